"""What a settled step meets of this package, and what `undo` leaves on an optimizer."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_pre_hook,
)

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, optimizing, reference
from tests.optimizers.test_optimizers import Own


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, skips=False):
        hidden = self.first(torch.ones(2, 4))
        return (hidden if skips else self.last(hidden)).square().sum()


def train(model, optimizer, steps, **inputs):
    for _ in range(steps):
        optimizer.zero_grad()
        model(**inputs).backward()
        optimizer.step()


def global_hooks():
    return len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)


def traces(optimizer):
    hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    return hooks + sum(name == "step" or "fsdp_compat" in name for name in vars(optimizer))


def fsdp1(**options):
    return FSDP(Net(), device_id=rig.device(), **options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def early():
    optimizer = sgd(model := Net())
    return jobs.shard(2, model), optimizer


def replicas():
    model = fsdp1(sharding_strategy=ShardingStrategy.NO_SHARD)
    return model, sgd(model)


def one_shard_each():
    alone = [dist.new_group([rank]) for rank in range(rig.world())][rig.rank()]
    model = fsdp1(sharding_strategy=ShardingStrategy.HYBRID_SHARD, process_group=(alone, dist.group.WORLD))
    return model, sgd(model)


def empty_group():
    model = fsdp1(use_orig_params=True)
    return model, torch.optim.SGD([{"params": model.parameters(), "weight_decay": 0.1}, {"params": []}], lr=0.01)


def undeclared():
    model = fsdp1(use_orig_params=True)
    return model, Own(model.parameters(), lambda gradient: 1.0)


def adafactor():
    model = fsdp1(use_orig_params=True)
    return model, optimizing.make("adafactor", model.parameters())


def flat():
    model = fsdp1()
    return model, sgd(model)


HEALTHY = early, replicas, one_shard_each, empty_group, undeclared


def settle():
    rig.start()
    for make in HEALTHY:
        model, optimizer = make()
        model().backward()
        assert traces(optimizer) + global_hooks(), make
        optimizer.step()
        train(model, optimizer, 1)
        assert traces(optimizer) == global_hooks() == 0, make


def test_a_healthy_job_has_no_step_hook_after_its_first_step(on_ranks):
    on_ranks(settle)


def undo_each():
    rig.start()
    for make in (*HEALTHY, adafactor, flat):
        model, optimizer = make()
        if make in (adafactor, flat):  # their hooks stay, since each step needs them
            train(model, optimizer, 2, skips=make is flat)
        else:
            model().backward()
        if make is not replicas:
            with torch.no_grad():
                model()
        assert traces(optimizer) + global_hooks(), make
        fsdp_compat.undo()
        assert traces(optimizer) == global_hooks() == 0, make
        fsdp_compat.apply()


def test_undo_leaves_nothing_on_an_optimizer_or_among_the_global_hooks(on_ranks):
    on_ranks(undo_each)


def evaluate_in_a_global_hook():
    rig.start()
    model, optimizer = replicas()
    model().backward()

    def evaluate(*_):
        with torch.no_grad():
            model()

    handles = [register_optimizer_step_pre_hook(hook) for hook in (evaluate, lambda *_: None)]
    optimizer.step()
    train(model, optimizer, 2)
    fsdp_compat.undo()
    assert global_hooks() == len(handles)


def test_the_users_global_step_hook_may_run_a_pass(on_ranks):
    on_ranks(evaluate_in_a_global_hook)


def drop_each():
    rig.start()
    for make in (*HEALTHY, adafactor):
        model, optimizer = make()
        train(model, optimizer, 1 if make is adafactor else 0)
        reference = weakref.ref(optimizer)
        del optimizer
        gc.collect()
        assert reference() is None, make


def test_no_optimizer_is_kept_alive(on_ranks):
    on_ranks(drop_each)


def votes_in_each_step():
    """From the fifth step on the last layer has no gradient, which the rank that holds none of it cannot see."""
    rig.start()
    (model, optimizer), alone, votes = adafactor(), Net(), []
    beside = optimizing.make("adafactor", alone.parameters())
    for number in range(7):
        for each, stepper in ((alone, beside), (model, optimizer)):
            stepper.zero_grad()
            each().backward()
            for parameter in each.last.parameters():
                parameter.grad = parameter.grad if number < 4 else None
        beside.step()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            optimizer.step()
        votes.append(sum(call.kwargs.get("op") == dist.ReduceOp.MAX for call in all_reduce.call_args_list))
    reference.expect_weights(model, alone)
    return votes


def test_a_whole_step_votes_only_when_a_ranks_gradients_or_state_have_changed(on_ranks):
    assert on_ranks(votes_in_each_step) == [[1, 1, 0, 0, 1, 0, 0]] * 2


def step_without_rank_0():
    """The store of a job that torchrun did not start ends with rank 0."""
    rig.start()
    group = dist.new_group([1, 2])
    if rig.rank():
        model, alone = fsdp1(use_orig_params=True, process_group=group), Net()
        with mock.patch("fsdp_compat.ranks.meetings.meet", side_effect=AssertionError("the store is gone")):
            for each in (model, alone):
                train(each, optimizing.make("adafactor", each.parameters()), 2)
        with FSDP.summon_full_params(model):
            torch.testing.assert_close(model.first.weight, alone.first.weight)
    dist.barrier()


def test_a_whole_step_in_a_group_without_rank_0_needs_no_store(on_ranks):
    on_ranks(step_without_rank_0, ranks=3)


def reductions_in_clipping():
    from torch.distributed.tensor.debug import CommDebugMode

    rig.start()
    alone = Net()
    model = jobs.shard(2, copy.deepcopy(alone))
    for _ in range(2):  # the first call also compares the whole norm with what torch would have returned
        for each in (alone, model):
            each.zero_grad()
            each().backward()
        with CommDebugMode() as collectives:
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
    assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(alone.parameters(), 0.1).item())
    torch.testing.assert_close(model.first.weight.grad.full_tensor(), alone.first.weight.grad)
    fsdp_compat.undo()
    assert torch.nn.utils.get_total_norm is torch.nn.utils.clip_grad._get_total_norm
    return collectives.get_total_counts()


@pytest.mark.stacks("latest", "v4.57")
def test_clipping_fsdp2s_gradients_reduces_the_norm_once(on_ranks):
    assert on_ranks(reductions_in_clipping) == [1, 1]
