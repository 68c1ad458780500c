"""Step counts in flat parameters, gradients that FSDP does not reduce, and the right jobs that look like faults."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, optimizing, reference, toys


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, task):
        return self.heads[task](self.body(torch.ones(4)).tanh()).square().sum()


class Logging(torch.optim.AdamW):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        return super().step(closure)


TURNS = [0, 0, 0, 1, 1, 0, 2, 1, 2]


def train_in_turns(model, kind, options, style):
    optimizer = kind(model.parameters(), lr=0.02, eps=1e-3, weight_decay=0.1, **options)
    scaler = ShardedGradScaler("cpu", init_scale=4, enabled=style == "scaler")
    for number, task in enumerate(TURNS):
        optimizer.zero_grad()
        if style == "closure":
            optimizer.step(lambda: model(task).backward())  # noqa: B023
            continue
        scaler.scale(model(task) * (1e38 if style == "scaler" and number == 3 else 1)).backward()
        if style == "own-gradient":  # so no weight is ever left out
            for parameter in model.parameters():
                parameter.grad = 0.1 * parameter.detach() + (0 if parameter.grad is None else parameter.grad)
        scaler.step(optimizer)
        scaler.update()
    assert getattr(optimizer, "steps", len(TURNS)) == len(TURNS)
    return optimizer


def heads_in_turn():
    rig.start()
    for how in [
        (torch.optim.Adam, {"amsgrad": True}, "plain"),
        (torch.optim.AdamW, {"foreach": True}, "closure"),
        (torch.optim.AdamW, {"fused": True}, "scaler"),
        (torch.optim.AdamW, {}, "own-gradient"),
        (torch.optim.NAdam, {}, "plain"),
        (torch.optim.RAdam, {}, "plain"),
        (torch.optim.Adamax, {}, "plain"),
        (Logging, {}, "closure"),
    ]:
        model, alone = jobs.shard(1, Tasks()), Tasks()
        train_in_turns(alone, *how)
        optimizer = train_in_turns(model, *how)
        reference.expect_weights(model, alone, f"with {how}, weights")
        assert FSDP.optim_state_dict(model, optimizer) is not None
        assert [state["step"] for state in optimizer.state.values()] == [len(TURNS) - (how[2] == "scaler")]


@pytest.mark.stacks("latest", "v4.57")
def test_a_weight_in_a_flat_parameter_counts_only_its_own_steps(on_ranks):
    on_ranks(heads_in_turn, ranks=3)


def sparse_table_outside():
    from accelerate import Accelerator

    jobs.launch(2)
    torch.manual_seed(0)
    model, table, ids = nn.Linear(4, 4), nn.Embedding(6, 4, sparse=True), torch.arange(rig.world())
    alone = copy.deepcopy(table)
    model(alone(ids)).square().mean().backward()
    model, _ = Accelerator().prepare(model, torch.optim.SGD([*model.parameters(), table.weight], lr=0.1))
    model(table(ids[rig.rank()][None])).square().mean().backward()
    torch.testing.assert_close(table.weight.grad.coalesce(), alone.weight.grad.coalesce())


def test_a_sparse_gradient_outside_the_model_is_averaged_and_stays_sparse(on_ranks):
    on_ranks(sparse_table_outside)


def late_masters():
    rig.start()
    masters = list((model := Tasks()).parameters())
    optimizer, model = torch.optim.SGD(masters, lr=0.1), jobs.shard(2, model)
    for _ in range(2):  # to hold them is no fault
        model(0).backward()
        optimizer.step()
    masters[0].grad = model.body.weight.grad.full_tensor()
    with pytest.raises(fsdp_compat.FsdpCompatError, match="FSDP_COMPAT_DISABLE=early-optimizer"):
        optimizer.step()


def test_master_weights_that_get_their_first_gradient_late_are_stopped(on_ranks):
    on_ranks(late_masters)


def decay_with_local_files():
    jobs.launch(1, use_orig_params=False, state_dict_type="LOCAL_STATE_DICT")
    trainer = jobs.trainer(toys.llama(layers=1, use_cache=False), toys.lm_batch(2 * rig.world()), weight_decay=0.1)
    with pytest.raises(fsdp_compat.FsdpCompatError, match=r"Trainer spares \S*norm\.weight"):
        trainer.train()


def test_trainer_is_stopped_where_flat_parameters_must_stay_and_norms_would_decay(on_ranks):
    on_ranks(decay_with_local_files)


def sums_then_rescales():
    """On stock each replica has its own gradient, divided by their number. The first pass overflows."""
    rig.start()
    group, alone = [dist.new_group([rank]) for rank in range(rig.world())][rig.rank()], Tasks()
    for sums, rescales in ((True, "torch"), (True, "method"), (True, "scaler"), (False, "scaler")):
        if not sums and os.environ["FSDP_COMPAT_DISABLE"]:
            continue  # that job needs the patch
        options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "process_group": (group, dist.group.WORLD)}
        model, want = jobs.shard(1, Tasks(), **options), copy.deepcopy(alone)
        for net in (want, model):
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
            scaler = ShardedGradScaler("cpu", init_scale=16, enabled=rescales == "scaler")
            for step, bound in enumerate((0.1, 100, 100)):
                scaler.scale(net(0) * (1e38 if rescales == "scaler" and not step else 1)).backward()
                if net is model and sums:
                    for parameter in net.parameters():
                        dist.all_reduce(parameter.grad)
                if rescales == "method" and net is model:
                    net.clip_grad_norm_(bound)
                elif rescales != "scaler":
                    nn.utils.clip_grad_norm_(net.parameters(), bound)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        reference.expect_weights(model, want, f"with {sums, rescales}, weights")


def decays_everything():
    """Its names fit no weight of this model, on one process either. So it looks like a job that flat names fool."""

    def train(model, batch):
        groups = [{"params": [], "weight_decay": 0.5}, {"params": [], "weight_decay": 0.0}]
        for name, parameter in model.named_parameters():
            groups[name.endswith(("bias", "LayerNorm.weight"))]["params"].append(parameter)
        optimizing.train(model, torch.optim.AdamW(groups, **reference.ADAM), batch)
        return model

    rig.start()
    batch = toys.lm_batch(2 * rig.world())
    model = train(jobs.shard(1, toys.llama(layers=1, use_cache=False)), toys.mine(batch))
    reference.expect_weights(model, train(toys.llama(layers=1, use_cache=False), batch))


def own_heads_from_one_seed():
    """Each rank's task has its own head, which starts as the others do. So it looks like a forgotten all-reduce."""
    rig.start()
    batch, alone = toys.lm_batch(rig.world()), toys.llama(layers=1, use_cache=False)
    heads = nn.ModuleList(copy.deepcopy(alone.lm_head) for _ in range(rig.world()))
    optimizer = torch.optim.SGD(
        [{"params": alone.model.parameters(), "lr": 0.1 / len(heads)}, {"params": heads.parameters()}], 0.1
    )
    for _ in range(3):
        for rank, head in enumerate(heads):
            alone.lm_head = head
            alone(**{key: rows[rank, None] for key, rows in batch.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    alone.lm_head = heads[rig.rank()]
    for how in ("ignored_states", "ignored_params", "outside"):
        model = toys.llama(layers=1, use_cache=False)
        if how == "outside":
            jobs.shard(2, model.model)
        else:
            model = jobs.shard(1 if how == "ignored_states" else 2, model, **{how: {model.lm_head.weight}})
        optimizing.train(model, torch.optim.SGD(model.parameters(), lr=0.1), toys.mine(batch), 3)
        reference.expect_weights(model, alone)


def embeddings_that_differ_from_the_start():
    rig.start()
    model = toys.llama(layers=1, use_cache=False)
    model.model.embed_tokens.weight.data += 0.01 * rig.rank()
    jobs.shard(2, model.model.layers[0])
    optimizing.train(model, torch.optim.SGD(model.parameters(), lr=0.1), toys.mine(toys.lm_batch(rig.world())), 3)


def penalty_of_squares():
    """Its gradient on a slice is the whole weight's. It reads the same slices as a penalty of norms, which is wrong."""
    rig.start()
    model, alone = jobs.shard(1, Tasks(), use_orig_params=True), Tasks()
    for net in (model, alone):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        for _ in range(2):
            loss = sum(net(task) for task in range(3))
            (loss + 0.1 * sum(parameter.square().sum() for parameter in net.parameters())).backward()
            optimizer.step()
            optimizer.zero_grad()
    reference.expect_weights(model, alone)


def rank_0_adds_up_norms():
    """Before torch 2.11 that takes no collective, so the import cannot reduce a norm ahead of `norm() + eps`."""
    rig.start()
    model = jobs.shard(2, Tasks())
    if rig.rank() == 0:
        assert sum(parameter.norm() for parameter in model.parameters()).item() > 0
    dist.barrier()


@pytest.mark.stacks("v4.57")
def test_one_rank_may_log_a_sum_of_norms(on_ranks):
    on_ranks(rank_0_adds_up_norms, collective_timeout=20)


def without_our_warnings(name):
    job = globals()[name]
    with warnings.catch_warnings():
        if job is not sums_then_rescales:  # it is told that its sum is not needed
            warnings.simplefilter("error", fsdp_compat.FsdpCompatWarning)
        job()


@pytest.mark.parametrize("disabled", ["", pytest.param("all", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "job",
    [
        sums_then_rescales,
        decays_everything,
        own_heads_from_one_seed,
        embeddings_that_differ_from_the_start,
        penalty_of_squares,
    ],
)
def test_a_right_job_stays_right(on_ranks, job, disabled):
    on_ranks(without_our_warnings, job.__name__, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)
