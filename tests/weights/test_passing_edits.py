"""Right jobs whose edits of gathered weights must not last, and those that use `.data` around an evaluation."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.multiprocessing.reductions import StorageWeakRef

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, sampling, toys


class Layer(nn.Linear):
    def forward(self, x):
        weight, kept = self.weight, self.weight.data.clone()
        noise = torch.arange(weight.numel(), device=x.device).sin().view_as(weight).to(x.dtype)
        if self.edit == "binarize":
            weight.latent = getattr(weight, "latent", kept)
            weight.data.copy_(weight.latent.sign())
        elif self.edit == "swap":
            weight.data = weight.data + noise
            x.register_hook(lambda _: setattr(weight, "data", kept))
        elif self.edit == "undo-in-backward":
            weight.data.add_(noise)
            x = x.view_as(x)  # the gradient of the input itself comes after FSDP has freed the weight

            def undo(_):
                weight.data.copy_(kept)

            x.register_hook(undo)
        elif self.edit == "undo-at-once":
            weight.data.add_(10 * noise).sub_(10 * noise)
        return super().forward(x).tanh()


class Net(nn.Module):
    def __init__(self, edit="none"):
        super().__init__()
        torch.manual_seed(0)
        self.scale, self.edit = nn.Parameter(torch.ones(1)), edit
        self.first, self.layer, self.head = nn.Linear(8, 8), Layer(8, 8), nn.Linear(8, 64)
        self.layer.edit = edit

    def forward(self, x):
        if self.edit == "idle-clamp":
            self.scale.data.clamp_(0, 5)
        return (self.scale * self.head(self.layer(self.first(x)))).float().square().mean()


def rows():
    return torch.arange(16.0, device=rig.device()).cos().view(2, 8)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(rows()).backward()
        for parameter in filter(lambda one: hasattr(one, "latent"), model.parameters()):
            parameter.data.copy_(vars(parameter).pop("latent"))
        optimizer.step()
        optimizer.zero_grad()


def evaluate(model):
    with torch.no_grad():
        for _ in range(2):
            model(rows())


def evaluate_an_average(model):
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.data.mul_(0.5)
    evaluate(model)
    for parameter in parameters:
        parameter.data.mul_(2)


def clamp_after_evaluating(model):
    evaluate(model)
    model.scale.data = model.scale.data.clamp(0, 5)
    train(model)


def as_on_one_process(fsdp, edit, script):
    rig.start()
    model = Net(edit)
    alone = copy.deepcopy(model).to(rig.device())
    options = sampling.kept_after_forward(fsdp) if "undo" in edit or edit == "binarize" else {}
    if fsdp == 1:
        options["use_orig_params"] = True
    model = jobs.shard(fsdp, model, Layer, **options)
    script(alone)
    script(model)
    reference.expect_weights(model, alone)


def masters_keep_their_digits():
    rig.start()
    model = Net("undo-at-once")
    want = reference.weights(model)
    model = jobs.shard(2, model, Layer, mp_policy=torch_fsdp.MixedPrecisionPolicy(torch.bfloat16))
    evaluate(model)
    model.head.weight.data.add_(10)
    evaluate(model)
    model.head.weight.data.sub_(10)
    reference.expect_weights(model, want, tolerance=1e-9)


def old_shards_are_freed(fsdp):
    rig.start()
    model = jobs.shard(fsdp, Net(), Layer, **({"use_orig_params": False} if fsdp == 1 else {}))
    evaluate(model)
    if fsdp == 1:  # as a script offloads a model by hand
        model._handle.reshard(True)
        flat = model._handle.flat_param
        memory = StorageWeakRef(flat.untyped_storage())
        flat.data = flat._local_shard = flat.data.to("cpu", copy=True)
    else:
        model.reshard()
        memory = StorageWeakRef(model.head.weight._local_tensor.untyped_storage())
        model.double()
    gc.collect()
    assert memory.expired()


RIGHT_JOBS = {
    "binarized": (as_on_one_process, 1, "binarize", train),
    "swapped": (as_on_one_process, 1, "swap", train),
    "undone-in-backward": (as_on_one_process, 1, "undo-in-backward", train),
    "average-evaluated": (as_on_one_process, 2, "idle-clamp", evaluate_an_average),
    "clamped-by-assignment": (as_on_one_process, 1, "none", clamp_after_evaluating),
    "undone-in-bf16": (masters_keep_their_digits,),
    "moved-1": (old_shards_are_freed, 1),
    "moved-2": (old_shards_are_freed, 2),
}


def run(job):
    function, *args = RIGHT_JOBS[job]
    function(*args)


@pytest.mark.parametrize("disabled", ["", pytest.param("all", marks=pytest.mark.long)])
@pytest.mark.parametrize("job", RIGHT_JOBS)
def test_it_stays_right(on_ranks, job, disabled):
    on_ranks(run, job, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)


def gathers_after_a_summon(use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = jobs.shard(1, toys.llama(use_cache=False), use_orig_params=use_orig_params)
    rows, group, counts = toys.mine(toys.lm_batch(4)), torch.distributed.group.WORLD, []
    with torch.no_grad():
        for summons in (False, False, True):
            if summons:
                with FullyShardedDataParallel.summon_full_params(model, writeback=False):
                    pass
            before = group._get_sequence_number_for_group()
            model.eval()(**rows)
            counts.append(group._get_sequence_number_for_group() - before)
    assert counts[2] == counts[1]


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdps_own_assignments_are_no_edit(on_ranks, use_orig_params):
    on_ranks(gathers_after_a_summon, use_orig_params)
