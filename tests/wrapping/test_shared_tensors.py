"""Containers, ties and rows that are shared: the right jobs that pass through their patches, and what is refused."""

import copy
import gc
import io
import weakref
from collections import defaultdict, deque

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.fsdp.containers import Loan
from fsdp_compat.fsdp.tensors import map_tensors
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.wrapping.shared_containers import Noting, NotingStack


def bf16():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    return {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}


def test_a_units_edits_come_back_with_the_callers_own_tensors():
    first, second = torch.zeros(1), torch.ones(1)
    given = [first, second], defaultdict(list, kept=first, gone=second, names={"a"}), deque([1])
    loan = Loan(is_root=False)
    skips, notes, queue = loan.lend(given, map_tensors(torch.Tensor.half, given))
    assert skips[0].dtype == torch.half and notes["names"] is given[1]["names"] and queue is given[2]
    notes["moved"] = skips.pop(0)
    del notes["gone"]
    assert notes.default_factory is list
    assert loan.settle() == ([], True)
    assert [id(tensor) for tensor in given[0]] == [id(second)]
    assert list(given[1]) == ["kept", "names", "moved"] and given[1]["moved"] is given[1]["kept"] is first


class Reading(nn.Linear):
    def forward(self, x, features):
        return checkpoint(lambda: nn.Linear.forward(self, x * features[0]).tanh(), use_reentrant=False)


class Popping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Reading(4, 4), Reading(4, 4)

    def forward(self, batch):
        features = [batch.pop("x").float()]
        return self.second(self.first(features[0], features), features).sum()


def popped_batch_and_recomputed_list():
    """The script reads what the root has popped, and each block reads its cast list again in the backward pass."""
    rig.start()
    model, batch = jobs.shard(2, Popping(), Reading, **bf16()), {"x": torch.ones(2, 4)}
    for _ in range(2):
        model(batch).backward()
    assert batch["x"].dtype == torch.float32


class Flattening(nn.Linear):
    def forward(self, batch, options):
        batch.pop("labels")
        if "x" in batch:
            batch["x"] = batch["x"].flatten(1)
        return super().forward(options["offset"] + batch.get("x", 0))


def batches_that_the_script_reads_again():
    """One has a tensor that FSDP casts, and one has none. The options are in a dict that refuses edits."""
    from torch.fx.immutable_collections import immutable_dict

    rig.start()
    model = jobs.shard(2, Flattening(4, 4), Flattening, **bf16())
    for batch in ({"x": torch.ones(2, 2, 2), "labels": torch.arange(2)}, {"labels": torch.arange(2)}):
        given = dict(batch)
        model(batch, immutable_dict(offset=torch.ones(2, 4)))
        assert all(batch[key] is value for key, value in given.items())


class Advancing(nn.Linear):
    def forward(self, streams):
        streams["hidden"] = super().forward(streams["hidden"]).tanh()
        return streams


class Streams(nn.Sequential):
    def forward(self, x, call):
        first, *blocks = self
        streams = {"hidden": first(x)}
        for block in blocks:
            streams = call(block, streams)
        return streams["hidden"].sum()


def checkpointed_blocks_return_their_dict():
    rig.start()
    torch.manual_seed(0)
    alone = Streams(nn.Linear(4, 4), Advancing(4, 4), Advancing(4, 4))
    model = jobs.shard(2, copy.deepcopy(alone), Advancing)
    alone(torch.ones(2, 4), lambda block, streams: block(streams)).backward()
    model(torch.ones(2, 4), lambda *call: checkpoint(*call, use_reentrant=False)).backward()
    for one in (alone, model):
        torch.optim.SGD(one.parameters(), lr=0.1).step()
    reference.expect_weights(model, alone)


def a_failed_pass_frees_its_activations():
    seen = []

    def run_out_of_memory(_, args):
        seen.append(weakref.ref(args[0].untyped_storage()))
        raise MemoryError

    rig.start()
    model = jobs.shard(2, NotingStack(), Noting)
    model.blocks[1].gate.register_forward_pre_hook(run_out_of_memory)
    with pytest.raises(MemoryError):
        model(torch.ones(4, 16), {"gate": []})
    gc.collect()
    assert seen[0]() is None


def one_rank_edits_gathered_rows_of_a_temporary():
    """The other ranks need not join, so the edit holds no collective."""
    rig.start()
    model = jobs.shard(2, nn.Linear(4, 6), nn.Linear)
    rows = (model.weight.data * 2).chunk(3)[0]
    rows.sum().full_tensor()
    if rig.rank() == 0:
        rows.mul_(255)
    dist.barrier()


def compiled_with_containers_and_slices():
    from torch._dynamo.utils import counters

    rig.start()
    model = jobs.shard(2, Popping(), Reading, **bf16())
    torch.compile(model, backend="eager")({"x": torch.ones(2, 4)}).backward()
    halve = torch.compile(lambda weight: weight[:, :2].chunk(2, 1)[0] * 2, backend="eager", fullgraph=True)
    assert halve(model.first.weight.detach()).shape == (4, 1)
    return sum(counters["graph_break"].values())


def sharing_pair(fsdp, frozen=False):
    rig.start()
    pair = [tricky.build("plain") for _ in range(2)]
    pair[1].embedding.weight = pair[0].embedding.weight.requires_grad_(not frozen)
    return pair, {"use_orig_params": False} if fsdp == 1 else {}


def shared_frozen_weight():
    pair, _ = sharing_pair(2, frozen=True)
    want = reference.sgd(pair[0], tricky.batch(), steps=2)
    for model in [jobs.shard(2, model) for model in pair]:
        tricky.train(model)
        reference.expect_weights(model, want)


def shared_unit():
    pair, _ = sharing_pair(1)
    pair[1].embedding = pair[0].embedding = jobs.shard(1, pair[0].embedding)
    models = [jobs.shard(1, model) for model in pair]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        tricky.train(model, optimizer, steps=1)


def teachers_that_never_train(fsdp):
    """One gets gradients and has no optimizer. The other is in the optimizer, and gets no gradients."""
    for gets_gradients in (True, False):
        pair, options = sharing_pair(fsdp)
        teacher, student = (jobs.shard(fsdp, model, **options) for model in pair)
        held = student if gets_gradients else nn.ModuleList([teacher, student])
        optimizer = torch.optim.SGD(held.parameters(), lr=0.1)
        with torch.set_grad_enabled(gets_gradients):
            target = teacher(**tricky.batch())["loss"]
        (student(**tricky.batch())["loss"] * target).backward()
        optimizer.step()


def stages_add_up_the_tie():
    pair, _ = sharing_pair(2)
    models = nn.ModuleList(jobs.shard(2, model) for model in pair)
    optimizer = torch.optim.SGD(models.parameters(), lr=0.1)
    (models[0](**tricky.batch())["loss"] + 2 * models[1](**tricky.batch())["loss"]).backward()
    first, second = (model.embedding.weight for model in models)
    second.grad.copy_(first.grad.add_(second.grad))
    optimizer.step()
    assert first.to_local().equal(second.to_local())


def fsdp1_stages_add_up_the_tie():
    pair, options = sharing_pair(1)
    models = nn.ModuleList(jobs.shard(1, model, nn.Embedding, **options) for model in pair)
    optimizer = torch.optim.SGD(models.parameters(), lr=0.1)
    (models[0](**tricky.batch())["loss"] + 2 * models[1](**tricky.batch())["loss"]).backward()
    first, second = (next(model.embedding.parameters()) for model in models)
    second.grad.copy_(first.grad.add_(second.grad))
    optimizer.step()
    assert first.equal(second)


def reads_rows_and_writes_columns_alone():
    rig.start()
    torch.manual_seed(0)
    alone = nn.Linear(4, 6)
    model = jobs.shard(2, copy.deepcopy(alone), nn.Linear)
    with torch.no_grad():
        rows = model.weight[1:5]
        torch.save(rows, file := io.BytesIO())
        assert b"fsdp_compat" not in file.getvalue()
        copy.deepcopy(rows).zero_()
        rows.clone().zero_()
        assert (rows * 2).full_tensor().equal(alone.weight[1:5] * 2)
    (model.weight.data[:, :2][1:3] * model.weight[1:3, :2]).sum().backward()
    reference.expect_weights(model, alone)
    if rig.rank() == 0:
        model.weight.data[:, :1].zero_()
        model.weight.data[:] = torch.ones_like(model.weight)
        model.weight.data[..., 1:].zero_()
    dist.barrier()


def first_pass_alone_without_a_unit():
    class Optional(nn.Sequential):
        def forward(self, x, is_needed):
            return super().forward(x) if is_needed else x

    rig.start()
    model = jobs.shard(2, Optional(nn.Linear(4, 4)), nn.Linear)
    if rig.rank() == 0:
        with torch.no_grad():
            model(torch.ones(4), is_needed=False)
    dist.barrier()


def own_floats_in_a_buffer():
    jobs.launch(2, transformer_cls_to_wrap="Block", cpu_ram_efficient_loading=True)
    net = tricky.build("plain")
    net.register_buffer("offset", torch.tensor(rig.rank() + 0.5), persistent=False)
    jobs.prepare(net)
    assert net.offset == rig.rank() + 0.5


def own_values_in_an_emptied_buffer():
    jobs.launch(2, transformer_cls_to_wrap="Block", cpu_ram_efficient_loading=True)
    net = tricky.build("plain")
    net.register_buffer("expert", torch.tensor(0), persistent=False)
    net.to_empty(device="cpu").expert.data.fill_(rig.rank() + 1)
    jobs.prepare(net)
    assert net.expert == rig.rank() + 1


def a_tie_of_modules_that_only_rank_0_has():
    jobs.launch(2, transformer_cls_to_wrap="Block", cpu_ram_efficient_loading=True)
    net = tricky.build("tied-head")
    want = reference.sgd(net, tricky.batch(), steps=2)
    net.add_module(f"probe_{rig.rank()}", probe := nn.Module())
    probe.weight = net.embedding.weight
    _, model, optimizer = jobs.prepare(net)
    tricky.train(model, optimizer)
    reference.expect_weights(model, want)


def penalty_in_a_branch_that_never_runs():
    """Until a pass runs, it cannot be told from the job that `verify` flags in test_verify_wrapping.py."""

    class Penalized(tricky.Net):
        def body(self, hidden):
            if hidden.isnan().any():
                hidden = hidden * sum(weight.norm() for weight in self.parameters())
            return super().body(hidden)

    rig.start()
    torch.manual_seed(0)
    want = reference.sgd(net := Penalized(), tricky.batch(), steps=2)
    tricky.train(model := jobs.shard(1, net, tricky.Block, use_orig_params=True))
    reference.expect_weights(model, want)


def blank_model_runs_for_its_shapes():
    """It has the facts of the blank teacher that `verify` flags in test_verify_wrapping.py."""
    import transformers as tf
    from safetensors.torch import save_file

    jobs.launch(1, cpu_ram_efficient_loading=True)
    alone, folder = toys.llama(), rig.scratch() / f"renamed-{rig.rank()}"
    alone.config.save_pretrained(folder)
    stored = {name.replace("weight", "kernel"): value for name, value in alone.state_dict().items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    model = tf.LlamaForCausalLM.from_pretrained(folder, key_mapping={"kernel": "weight"})
    assert model(toys.tokens(1)).logits.shape[-1] == toys.VOCAB
    reference.expect_weights(jobs.prepare(model)[1], alone)


def job(function, *args, stacks=("latest",)):
    name = "-".join([function.__name__, *map(str, args)])
    return pytest.param(function, args, id=name, marks=pytest.mark.stacks(*stacks))


RIGHT_JOBS = [
    job(popped_batch_and_recomputed_list, stacks=("latest", "v4.57")),
    job(batches_that_the_script_reads_again, stacks=("latest", "v4.57")),
    job(checkpointed_blocks_return_their_dict, stacks=("latest", "v4.57")),
    job(a_failed_pass_frees_its_activations),
    job(one_rank_edits_gathered_rows_of_a_temporary),
    job(shared_frozen_weight),
    job(shared_unit),
    *(job(teachers_that_never_train, fsdp) for fsdp in (1, 2)),
    job(stages_add_up_the_tie),
    job(fsdp1_stages_add_up_the_tie),
    job(reads_rows_and_writes_columns_alone, stacks=("latest", "v4.57", "v5.6")),
    job(first_pass_alone_without_a_unit),
    job(own_floats_in_a_buffer),
    job(own_values_in_an_emptied_buffer),
    job(blank_model_runs_for_its_shapes, stacks=("v4.57",)),
    job(penalty_in_a_branch_that_never_runs),
]


@pytest.mark.parametrize("disabled", ["", pytest.param("all", marks=pytest.mark.long)])
@pytest.mark.parametrize(("function", "args"), RIGHT_JOBS)
def test_it_stays_right(on_ranks, function, args, disabled):
    on_ranks(function, *args, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)


@pytest.mark.long
@pytest.mark.stacks("latest", "v4.57")
def test_compiled_code_gets_no_further_graph_break(on_ranks):
    off = {"FSDP_COMPAT_DISABLE": "shared-containers,indexed-writes"}
    assert on_ranks(compiled_with_containers_and_slices) == on_ranks(compiled_with_containers_and_slices, env=off)


def notes_inside_gathered(fsdp):
    from torch.distributed.fsdp import MixedPrecision

    rig.start()
    torch.manual_seed(0)
    alone, rows, penalties = NotingStack(), torch.linspace(-1, 1, 64).view(4, 16), {"gate": []}
    options = bf16() if fsdp == 2 else {"mixed_precision": MixedPrecision(torch.bfloat16, cast_forward_inputs=True)}
    model = jobs.shard(fsdp, copy.deepcopy(alone), Noting, **options)
    with fsdp_compat.gathered(model), torch.no_grad():
        assert model(rows, penalties).item() == pytest.approx(alone(rows, {"gate": []}).item(), rel=0.02)
    assert len(penalties["gate"]) == 3


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_units_edits_reach_its_caller_inside_gathered(on_ranks, fsdp):
    on_ranks(notes_inside_gathered, fsdp)


def test_a_rank_skips_the_holders_that_it_lacks(on_ranks):
    on_ranks(a_tie_of_modules_that_only_rank_0_has, collective_timeout=20)


def one_rank_writes_rows():
    rig.start()
    model = jobs.shard(2, nn.Linear(4, 6), nn.Linear)
    if rig.rank() == 0:
        with pytest.raises(fsdp_compat.FsdpCompatError, match="on every rank"):
            model.weight.data[[1, 4]] = 0.0
    dist.barrier()


def test_a_rank_that_writes_rows_alone_is_refused(on_ranks):
    on_ranks(one_rank_writes_rows, env={"FSDP_COMPAT_SAVE_WAIT": "1"})


def transposed_tie():
    rig.start()
    for order, first_row in ((1, 0), (-1, 0), (1, 1)):
        encoder, decoder = nn.Linear(4, 6), nn.Linear(6 - first_row, 4)
        decoder.weight = nn.Parameter(encoder.weight[first_row:].t())
        with pytest.raises(fsdp_compat.FsdpCompatError, match="shares its memory"):
            jobs.shard(2, nn.Sequential(*[encoder, decoder][::order]), nn.Linear)


def test_a_matrix_and_its_transpose_are_still_refused(on_ranks):
    on_ranks(transposed_tie)


def rows_with_tensor_parallelism():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    rig.start()
    torch.manual_seed(0)
    alone, mesh = nn.Linear(4, 8), init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(copy.deepcopy(alone), mesh["tensor"], ColwiseParallel())
    assert "__getitem__" not in vars(DTensor)
    jobs.shard(2, model, nn.Linear, mesh=mesh["data"])
    for one in (alone, model):
        one.weight.data[2].zero_()
        one.weight.data[3:6] = 2.0
    reference.expect_weights(model, alone)
    rows = model.weight.data[1:3]
    fsdp_compat.undo()
    assert "__getitem__" not in vars(DTensor) and type(rows) is DTensor


@pytest.mark.long
@pytest.mark.stacks("latest", "v4.57")
def test_rows_are_written_with_tensor_parallelism_until_undo(on_ranks):
    on_ranks(rows_with_tensor_parallelism, ranks=4)


def emptied_buffer():
    jobs.launch(2, transformer_cls_to_wrap="Buffered", cpu_ram_efficient_loading=True)
    net = tricky.build("buffers")
    table = net.layers[0].table.clone()
    if rig.rank():
        torch.empty_like = lambda tensor, **options: torch.full_like(tensor, 3, **options)  # junk that is never zero
        net.to_empty(device="cpu").double().float()
    jobs.prepare(net)
    assert net.layers[0].table.equal(table)


def test_a_buffer_that_was_emptied_gets_rank_0s_values(on_ranks):
    on_ranks(emptied_buffer)


def alias_of_an_unread_weight():
    import transformers as tf

    jobs.launch(2, cpu_ram_efficient_loading=True)
    stored = toys.llama().bfloat16()
    model, other = tf.LlamaForCausalLM.from_pretrained(jobs.on_disk(stored), dtype=torch.float32), torch.empty(0)
    other.data = model.lm_head.weight
    jobs.prepare(model)
    assert other.equal(stored.lm_head.weight.float())


def test_a_tensor_that_took_an_unread_weights_memory_has_its_values(on_ranks):
    on_ranks(alias_of_an_unread_weight)


def teacher_with_old_names():
    import transformers as tf
    from safetensors.torch import save_file

    jobs.launch(1, cpu_ram_efficient_loading=True)
    torch.manual_seed(0)
    alone = tf.BertModel(tf.BertConfig(toys.VOCAB, 8, 1, 1, 8)).eval()
    folder = rig.scratch() / f"bert-{rig.rank()}"
    alone.config.save_pretrained(folder)
    old = {name.replace("Norm.weight", "Norm.gamma"): value for name, value in alone.state_dict().items()}
    save_file(old, folder / "model.safetensors", {"format": "pt"})
    ids = toys.tokens(1)
    torch.testing.assert_close(tf.BertModel.from_pretrained(folder)(ids)[0], alone(ids)[0])


@pytest.mark.stacks("v4.57")
def test_an_unsharded_teacher_gets_weights_that_have_old_names(on_ranks):
    on_ranks(teacher_with_old_names)
