"""Writes and reads of weights while a pass has left them gathered: what must stay as on stock, and what must not."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.device_mesh import init_device_mesh

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import jobs, reference, sampling, toys
from tests.weights.test_passing_edits import Layer, Net, evaluate, rows, train

SHORT_WAITS = {"env": {"FSDP_COMPAT_SAVE_WAIT": "15"}, "collective_timeout": 20}


class Tables(nn.Module):
    """Of four ranks, the first holds `scale`, the first two `left`, and the last three `right`."""

    def __init__(self):
        super().__init__()
        self.scale, self.left, self.right = (nn.Parameter(torch.ones(size)) for size in (4, 24, 52))

    def forward(self):
        return self.scale.sum() + self.left.sum() + self.right.sum()


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


@torch.no_grad()
def writes_where_held(precision):
    rig.start()
    model = jobs.shard(1, Tables(), use_orig_params=True, **(sampling.bf16(1) if precision == "bf16" else {}))
    scale, left, right = model.parameters()
    model()
    before = collectives()
    for weight in (scale, left, right):
        if weight.numel():
            weight.data.clamp_(0, 5)
        assert model() == 80
        if weight.numel():
            weight.data = weight.data.clamp(0, 5)
        assert model() == 80
        if weight.numel():
            weight.clamp_(0, 5)
        assert model() == 80
    assert collectives() == before


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.long)])
def test_a_write_that_changes_nothing_may_skip_empty_parts(on_ranks, precision):
    on_ranks(writes_where_held, precision, ranks=4, **SHORT_WAITS)


@torch.no_grad()
def writes_that_change_one_rank():
    """With no collective between these passes, a rank may get several edits ahead of another."""
    rig.start()
    model, total = jobs.shard(1, Tables(), use_orig_params=True), 80
    weights = list(model.parameters())
    model()
    for weight, holder in zip(weights * 2, (0, 0, 1, 0, 1, 3), strict=True):
        for change in (0, 0, 1):
            weight.data[:1] += change * (rig.rank() == holder)
            total += change
            assert model() == total
    for holder in range(4):
        held = [weight for weight in weights if weight.numel()]
        for weight in held:
            weight.data = weight.data + (rig.rank() == holder and weight is held[0]) * (torch.arange(len(weight)) == 0)
        total += 1
        assert model() == total


def test_a_change_on_one_rank_reaches_all(on_ranks):
    on_ranks(writes_that_change_one_rank, ranks=4, **SHORT_WAITS)


@torch.no_grad()
def changes_where_held():
    rig.start()
    model = jobs.shard(1, Tables(), use_orig_params=True)
    model()
    if model.scale.numel():
        model.scale.data.mul_(2)
        with pytest.raises(fsdp_compat.FsdpCompatError, match="Make the edit on every rank"):
            model()
    dist.barrier()


def test_a_change_that_a_rank_never_hears_of_is_refused(on_ranks):
    on_ranks(changes_where_held, env={"FSDP_COMPAT_SAVE_WAIT": "0.3"})


def max_norm_in_replicas(fsdp):
    rig.start()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(16, 8, max_norm=1.0), nn.Linear(8, 2))
    want, mesh = reference.weights(model), init_device_mesh(rig.device().type, (2, 2), mesh_dim_names=("r", "s"))
    hybrid = {"device_mesh": mesh, "sharding_strategy": torch_fsdp.ShardingStrategy.HYBRID_SHARD}
    model = jobs.shard(fsdp, model, nn.Embedding, **(hybrid if fsdp == 1 else {"mesh": mesh}))
    with torch.no_grad():
        model(torch.tensor([4 * rig.rank()], device=rig.device()))
    reference.expect_weights(model, want)


@pytest.mark.parametrize("fsdp", [pytest.param(1, marks=pytest.mark.long), 2])
def test_max_norm_does_not_set_replicas_apart(on_ranks, fsdp):
    on_ranks(max_norm_in_replicas, fsdp, ranks=4)


def ablate(then):
    rig.start()
    model = Net()
    want = reference.weights(model)
    model = jobs.shard(2, model, Layer)
    evaluate(model)
    model.head.bias.data.zero_()
    evaluate(model)
    if then == "reshard":
        model.reshard()
    else:
        model.float()
        want["head.bias"].zero_()
    reference.expect_weights(model, want)


@pytest.mark.parametrize("then", ["reshard", "convert"])
def test_only_the_scripts_own_reshard_throws_an_edit_away(on_ranks, then):
    on_ranks(ablate, then)


def prune_between_evaluate_and_train():
    jobs.launch(2)
    trainer = jobs.trainer(toys.llama(use_cache=False), toys.lm_batch(4), learning_rate=0.0)
    trainer.evaluate()
    trainer.model.model.embed_tokens.weight.data.zero_()
    trainer.train()
    assert not reference.weights(trainer.model)["model.embed_tokens.weight"].any()


@pytest.mark.long
def test_trainers_reshard_keeps_an_edit(on_ranks):
    on_ranks(prune_between_evaluate_and_train)


def loss_after_two_passes(reads):
    def compute_loss(model, inputs, **_):
        with torch.no_grad():
            model(**inputs)
        loss = model(**inputs).loss
        if reads != "nothing":
            loss = loss + (count := size(model.lm_head.weight))
            assert count == whole
        return loss

    def size(weight):
        return (0 * weight + 1).sum()

    jobs.launch(1)
    model = toys.llama(use_cache=False)
    whole, trainer = model.lm_head.weight.numel(), jobs.trainer(model, toys.lm_batch(4))
    if reads == "compiled":
        size = torch.compile(size, backend="aot_eager", fullgraph=True)
    trainer.compute_loss = compute_loss
    trainer.train()


@pytest.mark.parametrize("reads", ["nothing", "head", pytest.param("compiled", marks=pytest.mark.long)])
def test_a_loss_that_reads_a_weight_is_told_that_it_is_whole(launcher, reads):
    outcome = launcher.run(Job(loss_after_two_passes, (reads,)))
    assert outcome.right, outcome.log
    assert len(re.findall("DISABLE=loss-reads-head", outcome.log)) == (reads != "nothing")


def part_on_shards():
    from torch.distributed.tensor.experimental import implicit_replication

    rig.start()
    model = Net()
    want = copy.deepcopy(model).to(rig.device()).head(rows())
    model = jobs.shard(2, model, Layer)
    with torch.no_grad(), implicit_replication():
        assert torch.allclose(model.head(rows()).full_tensor(), want, atol=1e-6)


def load_by_keyword():
    nn.Module.load_state_dict(self=Net(), state_dict=Net().state_dict())


def slope(model):
    inputs = rows().requires_grad_()
    return torch.autograd.grad(model(inputs), inputs)[0]


def slope_in_summon():
    rig.start()
    model = Net()
    alone = copy.deepcopy(model).to(rig.device())
    model = jobs.shard(1, model, Layer, **sampling.kept_after_forward(1))
    with torch_fsdp.FullyShardedDataParallel.summon_full_params(model):
        assert torch.allclose(slope(model.module), slope(alone))
    reference.expect_weights(model, alone)
    train(model)
    train(alone)
    reference.expect_weights(model, alone)


def slope_in_generate():
    def guide(ids, scores):
        with torch.enable_grad():
            hidden = torch.ones(1, 2, one.config.hidden_size, device=rig.device(), requires_grad=True)
            logits = inner(inputs_embeds=hidden, use_cache=False).logits
            slopes.append(torch.autograd.grad(logits.square().sum(), hidden)[0])
        return scores

    rig.start()
    slopes, inner = [], toys.llama().to(rig.device())
    for is_sharded in (False, True):
        one = jobs.shard(1, inner, sharding_strategy=torch_fsdp.ShardingStrategy.NO_SHARD) if is_sharded else inner
        with torch.no_grad():
            one(toys.tokens(1).to(rig.device()))
        one.generate(toys.tokens(1).to(rig.device()), max_new_tokens=1, logits_processor=[guide])
    assert torch.allclose(*slopes)


def resized_for_export():
    from transformers import AutoModelForCausalLM

    rig.start()
    alone, model = toys.llama(), jobs.shard(1, toys.llama(), use_orig_params=True)
    with torch_fsdp.FullyShardedDataParallel.summon_full_params(model, writeback=False):
        model.resize_token_embeddings(toys.VOCAB - 8)
        state = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        model.module.save_pretrained(rig.scratch() / str(rig.rank()), state_dict=state)
    alone.resize_token_embeddings(toys.VOCAB - 8)
    dist.barrier()
    reference.expect_weights(AutoModelForCausalLM.from_pretrained(rig.scratch() / "0"), alone)


def training_after_a_resize():
    rig.start()
    model = jobs.shard(1, toys.llama())
    with torch_fsdp.FullyShardedDataParallel.summon_full_params(model):
        model.resize_token_embeddings(toys.VOCAB + 8)
    with pytest.raises(fsdp_compat.FsdpCompatError, match="cannot train on"):
        model(**toys.mine(toys.lm_batch(4))).loss.backward()


def test_a_model_that_was_resized_for_an_export_does_not_train_on(on_ranks):
    on_ranks(training_after_a_resize)


@pytest.mark.parametrize("disabled", ["", pytest.param("all", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "job", [part_on_shards, load_by_keyword, slope_in_summon, slope_in_generate, resized_for_export]
)
def test_it_stays_right(on_ranks, job, disabled):
    on_ranks(job, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)


PRUNED_THEN_RESHARDED = """
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
torch.manual_seed(0)
model = fully_shard(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)).cuda(), reshard_after_forward=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + dist.get_rank())
for step in range(3):
    model(torch.randn(4, 8).cuda()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        model(torch.ones(4, 8).cuda())
        model[1].weight.mul_(0.5)
    model.reshard()
"""


@pytest.mark.long
def test_verify_flags_an_edit_that_reshard_has_thrown_away(verify, script):
    report = verify(script(PRUNED_THEN_RESHARDED))
    assert report.status == 1, str(report)


def frames_for_a_whole_model():
    from torch._dynamo.utils import counters

    model = torch.compile(jobs.shard(1, Net(), Layer, use_orig_params=True), backend="eager")
    for _ in range(2):
        train(model)
        evaluate(model)
    return counters["frames"]["total"]


@pytest.mark.long
def test_torch_compile_is_offered_few_more_frames_than_on_stock(on_ranks):
    stock, patched = (on_ranks(frames_for_a_whole_model, env={"FSDP_COMPAT_DISABLE": off}) for off in ("all", ""))
    assert patched[0] < stock[0] + 30
