"""Which optimizers are stepped on whole parameters, which are refused, and which are left alone."""

import copy
import math
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.features.optimizers import old_parameters
from fsdp_compat.scenarios import jobs, optimizing, qlora, reference, toys


def shard(fsdp, model, **options):
    return jobs.shard(fsdp, model, **({"use_orig_params": True} | options if fsdp == 1 else {}))


def beside_one_process(fsdp, make, train=optimizing.train, early=False, **options):
    model, batch = toys.llama(layers=1, use_cache=False), toys.lm_batch(2 * rig.world())
    alone = copy.deepcopy(model)
    optimizing.train(alone, make(alone.parameters()), batch)
    optimizer = make(model.parameters()) if early else None
    model = shard(fsdp, model, **options)
    optimizer = optimizer or make(model.parameters())
    train(model, optimizer, toys.mine(batch))
    reference.expect_weights(model, alone)
    return optimizer


class Own(torch.optim.Optimizer):
    """Undeclared. `scale` gives the number by which a gradient is divided."""

    def __init__(self, params, scale):
        super().__init__(params, {"lr": 0.01})
        self.scale, self.steps = scale, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            scale = self.scale(parameter.new_zeros(0) if parameter.grad is None else parameter.grad)
            if parameter.grad is not None:
                parameter.grad.div_(scale)
                torch._foreach_add_([parameter], [parameter.grad], alpha=-self.param_groups[0]["lr"])


def logs(gradient):
    gradient.norm().item()
    return 0.5


def reduces(gradient):
    squares = gradient.square().sum()
    if hasattr(squares, "full_tensor"):
        return squares.full_tensor().sqrt().item()
    if gradient.dim() < 2 and reduces.is_sharded:
        dist.all_reduce(squares)
    return squares.sqrt()


def right_steps(fsdp):
    rig.start()

    def make(parameters):
        parameters = list(parameters)
        reduces.is_sharded = all(parameter.dim() == 1 for parameter in parameters)
        return Own(parameters, scale)

    for scale in (logs, reduces, torch.compile(lambda gradient: gradient.new_ones(()), backend="eager"))[: 4 - fsdp]:  # noqa: B007
        optimizer = beside_one_process(fsdp, make)
        assert optimizer.steps == 2 and "step" not in vars(optimizer)


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize("fsdp", [1, 2])
def test_an_optimizer_that_logs_or_reduces_its_norms_is_left_alone(on_ranks, fsdp):
    on_ranks(right_steps, fsdp, ranks=3)


def wrong_steps(fsdp):
    """Under FSDP1 each rank holds nothing of one of the two parameters. The first step has no learning rate."""
    rig.start()
    for scale in (lambda gradient: math.sqrt(float(gradient.square().sum())), torch.norm)[: 3 - fsdp]:
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 7))
        model = FSDP(model, use_orig_params=True, device_id=rig.device()) if fsdp == 1 else shard(2, model)
        optimizer = Own(list(model.parameters())[::3], scale)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, float)
        with pytest.raises(fsdp_compat.FsdpCompatError, match="needs_whole_parameters = True"):
            for _ in range(3):
                model(torch.ones(2, 8)).square().sum().backward()
                optimizer.step()
                schedule.step()


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize("fsdp", [1, 2])
def test_one_that_takes_a_shards_norm_for_the_whole_is_stopped_on_every_rank(on_ranks, fsdp):
    on_ranks(wrong_steps, fsdp, ranks=3)


def refusal(fsdp, kind, *flags):
    with pytest.raises(fsdp_compat.FsdpCompatError) as caught:
        optimizing.job(fsdp, kind, "raw", "late", *flags)
    return str(caught.value)


@pytest.mark.parametrize(
    ("job", "way_out"),
    [
        ((1, "clipping-own-lamb"), "clip_grad_norm_"),
        ((1, "adafactor", "flat"), "use_orig_params=True"),
        ((2, "clipping-own-numbers"), "reduce the norm"),
    ],
)
def test_what_cannot_be_right_is_refused_on_every_rank(on_ranks, job, way_out):
    assert all(way_out in message for message in on_ranks(refusal, *job))


@pytest.mark.stacks("latest", "v4.57")  # torch 2.7 adds the epsilon to each rank's part of the norm
def test_fsdp2_serves_an_optimizer_that_declares_itself(on_ranks):
    on_ranks(optimizing.job, 2, "own-lamb", "resume")


def test_fsdp2_serves_one_that_clips_by_the_global_norm(on_ranks):
    on_ranks(optimizing.job, 2, "clipping-own-lamb", "resume")


class Counting(tf.Adafactor):
    steps = 0

    def __init__(self, params):
        super().__init__(params, lr=1e-2, scale_parameter=False, relative_step=False)

    def step(self, closure=None):
        self.steps += 1
        return super().step(closure)


def in_summon(model, optimizer, batch):
    for _ in range(2):
        model(**batch).loss.backward()
        with FSDP.summon_full_params(model, with_grads=True):
            optimizer.step()
        optimizer.zero_grad()


def subclass_steps():
    rig.start()
    runs = [(1, optimizing.train), (2, optimizing.train), (1, in_summon)]
    return [beside_one_process(fsdp, Counting, train).steps for fsdp, train in runs]


def test_a_subclass_steps_once_on_shards_and_inside_summon(on_ranks):
    assert on_ranks(subclass_steps) == [[2, 2, 2]] * 2


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def as_masters(model, optimizer, batch):
    from torch.distributed.tensor import distribute_tensor

    pairs = list(zip(optimizer.param_groups[0]["params"], model.parameters(), strict=True))
    for _ in range(2):
        model(**batch).loss.backward()
        optimizer.zero_grad()
        for master, weight in pairs:
            master.grad, weight.grad = weight.grad.full_tensor(), None
        optimizer.step()
        for master, weight in pairs:
            weight.detach().copy_(distribute_tensor(master.detach(), weight.device_mesh, weight.placements))
    assert not any(b"fsdp_compat" in pickle.dumps(master) for master, _ in pairs)


def after_a_trial(model, optimizer, batch):
    model(**batch).loss.backward()
    optimizer.zero_grad()
    optimizing.train(model, optimizer, batch)


def with_closure(model, optimizer, batch):
    for _ in range(2):
        optimizer.step(lambda: optimizer.zero_grad() or model(**batch).loss.backward())


def with_scaler(model, optimizer, batch):
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    for _ in range(2):
        scaler.scale(model(**batch).loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def after_loading(model, optimizer, batch):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, sgd(model.parameters())))
    optimizing.train(model, optimizer, batch)


def early_optimizers():
    rig.start()
    for train in (as_masters, after_a_trial, with_closure, with_scaler, after_loading):
        beside_one_process(2, sgd, train, early=True)
    beside_one_process(1, sgd, after_a_trial, early=True, use_orig_params=False)


def test_an_early_optimizer_follows_unless_the_script_steps_the_old_parameters(on_ranks):
    on_ranks(early_optimizers)


def swapped():
    layer = torch.nn.Linear(2, 2)
    old_parameters.remember([layer])
    torch.utils.swap_tensors(layer.bias, torch.nn.Parameter(torch.ones(2)))
    return old_parameters.place_of(layer.bias) == (layer, "bias")


def test_a_remembered_parameter_can_be_swapped(on_ranks):
    assert all(on_ranks(swapped))


def ignored_tables():
    jobs.launch(2, auto_wrap_policy="NO_WRAP")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4, sparse=True), *(torch.nn.Linear(4, 4) for _ in range(3)))
    model[2].weight.data += rig.rank()  # its bias is equal on all ranks, and yet the rank's own
    alone, ids = copy.deepcopy(model), torch.tensor([rig.rank()])
    accelerator = jobs.trainer(model, {"input": ids}).accelerator
    accelerator.state.fsdp_plugin.ignored_modules = list(model[:3])
    accelerator.prepare(model, sgd(model.parameters()))
    for each in (model, alone):
        each(ids).square().sum().backward()
    dist.all_reduce(alone[1].weight.grad.div_(rig.world()))
    for name in ("0.weight", "1.weight", "2.weight", "2.bias"):
        torch.testing.assert_close(model.get_parameter(name).grad, alone.get_parameter(name).grad)


def test_of_ignored_modules_only_dense_replicas_are_averaged(on_ranks):
    on_ranks(ignored_tables)


def own_backward():
    from accelerate import Accelerator

    jobs.launch(2)
    torch.manual_seed(0)
    model, probe, rows = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1), torch.randn(rig.world(), 4)
    alone = copy.deepcopy(probe)
    alone(model(rows).detach()).square().mean().backward()
    model, _ = Accelerator().prepare(model, sgd([*model.parameters(), *probe.parameters()]))
    output = model(rows[rig.rank()])
    output.sum().backward()
    probe(output.detach()).square().mean().backward()
    torch.testing.assert_close(probe.weight.grad, alone.weight.grad)


def test_parameters_outside_the_model_are_averaged_after_their_own_backward_pass(on_ranks):
    on_ranks(own_backward)


def hooked_step():
    rig.start()
    model, calls = jobs.shard(1, toys.llama(), use_orig_params=True), []
    optimizer = optimizing.make("adafactor", model.parameters())
    first = next(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append(first.sum().item()))
    optimizer.register_step_post_hook(lambda *_: calls.append(first.sum().item()))

    def closure():
        calls.append("closure")
        with torch.enable_grad():
            model(**toys.mine(toys.lm_batch(2))).loss.backward()
        return 7

    assert optimizer.step(closure) == 7
    return calls


def test_hooks_and_the_closure_run_once_around_a_whole_step(on_ranks):
    before, closure, after = on_ranks(hooked_step)[0]
    assert closure == "closure" and before != after


def grouped(model, is_decayed, decay=0.1):
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = ([p for name, p in named if is_decayed(name, p) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW(
        [{"params": next(groups), "weight_decay": decay}, {"params": next(groups)}], weight_decay=0
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizing.train(model, optimizer, toys.mine(toys.lm_batch(2)), 1)
    return " ".join(str(one.message) for one in caught)


def empty_groups():
    rig.start()
    for flat in (False, True):
        model = shard(1, toys.llama(layers=1), use_orig_params=not flat)
        assert all(parameter.ndim == len(parameter.shape) == 1 for parameter in model.parameters())
        with pytest.raises(fsdp_compat.FsdpCompatError, match="Nothing would be decayed"):
            grouped(model, lambda _, p: p.ndim > 1)
        assert "is empty" not in grouped(model, lambda _, p: p.ndim > 1, decay=0.0)
    # This job is right, and looks like one that groups its adapters by `ndim`.
    assert "is empty" not in grouped(shard(1, toys.lora(toys.llama(layers=1))), lambda name, _: "lora" not in name)


def test_a_job_whose_groups_with_decay_came_out_empty_is_stopped(on_ranks):
    on_ranks(empty_groups)


def explained(storage):
    jobs.launch(2)
    model = toys.lora(qlora.load(jobs.on_disk(toys.llama(width=64)), storage, torch.bfloat16))
    return [finding.id for finding in fsdp_compat.explain(jobs.prepare(model, mixed_precision="bf16")[1]).findings]


@pytest.mark.stacks("clients")
@pytest.mark.parametrize(("storage", "finding"), [("uint8", "unsharded-base"), ("float16", "cast-base")])
def test_explain_names_a_base_that_is_whole_or_cast(on_ranks, storage, finding):
    assert on_ranks(explained, storage, env={"FSDP_COMPAT_DISABLE": "packed-weights"})[0] == [finding]
    assert on_ranks(explained, storage)[0] == []


def ignored_beside_shards(kernel, starts_equal):
    jobs.launch(2, ignored_modules=r"model\.norm")
    model, batch = toys.llama(use_cache=False), toys.lm_batch(2 * rig.world())
    want = reference.adam(model, batch)
    model.model.norm.weight.data += 0 if starts_equal else rig.rank()
    trainer = jobs.trainer(model, batch)
    trainer.optimizer_cls_and_kwargs = torch.optim.AdamW, reference.ADAM | {kernel: True}
    if starts_equal:
        trainer.train()
        reference.expect_weights(trainer.model, want)
    else:
        with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
            trainer.train()


@pytest.mark.parametrize(
    ("kernel", "starts_equal"),
    [("foreach", True), pytest.param("fused", True, marks=pytest.mark.long), ("foreach", False)],
)
def test_an_ignored_module_that_is_averaged_steps_with_a_gpus_kernels(on_ranks, kernel, starts_equal):
    on_ranks(ignored_beside_shards, kernel, starts_equal)


def moments_in_blocks(size):
    """Releases of bitsandbytes before 0.44 have blocks of 2048 and need a GPU, so their state is made here."""
    import bitsandbytes as bnb

    from fsdp_compat.features.optimizers import quantized

    rig.start()
    parameter = jobs.shard(2, torch.nn.Linear(100, 100)).weight
    optimizer = bnb.optim.Adam8bit([parameter])
    start = optimizer.init_state

    def init_state(group, shard, *args):
        start(group, shard, *args)
        optimizer.state[shard].update({key: torch.zeros(-(-shard.numel() // size)) for key in ("absmax1", "absmax2")})

    optimizer.init_state = init_state
    moment = torch.linspace(1, 9, 5000)
    plain = {"state1": moment, "state2": moment, "step": 1}
    if size == 1024:
        with pytest.raises(fsdp_compat.FsdpCompatError, match="blocks of 256 or 2048"):
            quantized.encode(optimizer, parameter, plain)
    else:
        quantized.encode(optimizer, parameter, plain)
        decoded = quantized.decoded(optimizer, parameter)["state1"]().to_local().flatten()
        torch.testing.assert_close(decoded, moment, rtol=0.05, atol=0)


@pytest.mark.stacks("clients")
@pytest.mark.parametrize("size", [2048, 1024])
def test_8_bit_state_is_read_by_its_own_blocks(on_ranks, size):
    on_ranks(moments_in_blocks, size)
