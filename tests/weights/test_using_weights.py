"""Editing whole weights, and the calls of a part that must stay as they are on stock libraries."""

import copy

import pytest
import torch

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.engine import versions
from fsdp_compat.scenarios import habits, jobs, reference, toys
from fsdp_compat.scenarios.case import BF16, FSDP2

BOTH = [1, 2] if versions.matches(**FSDP2) else [1]


def edit(fsdp, *flags):
    def step(model, rows, number):
        model(**rows).loss.backward()
        with torch.no_grad():
            model(**rows)
            if number == 1:
                with fsdp_compat.gathered(model, write=True):
                    assert model.lm_head.weight.dtype is torch.float32
                    model(**rows)
                    if rig.rank() == 0 or not hasattr(model, "_is_fsdp_managed_module"):
                        model.lm_head.weight[-1] += 1 + 2**-12
                        model.model.layers[0].mlp.up_proj.weight.data = torch.eye(64, 32, device=rig.device())

    rig.start()
    return habits.expect_as_alone(fsdp, toys.llama(tied=True, use_cache=False), step, flags)


@pytest.mark.stacks("latest", "v4.57", "oldest")
@pytest.mark.parametrize("flags", [("bf16",), ("flat", "zero2")])
@pytest.mark.parametrize("fsdp", BOTH)
def test_the_shards_take_rank_0s_edits(on_ranks, fsdp, flags):
    if "bf16" in flags and not versions.matches(**BF16):
        pytest.skip("gloo cannot gather bf16")
    on_ranks(edit, fsdp, *flags, ranks=3)


def failed_edit(fsdp, fault):
    rig.start()
    model = jobs.shard(fsdp, toys.llama())
    with pytest.raises(fsdp_compat.FsdpCompatError) as caught, fsdp_compat.gathered(model, write=True):
        model.model.norm.weight.data.zero_()
        if rig.rank() == 1 and fault == "error":
            raise KeyError("mine")
        if rig.rank() == 1:
            model.lm_head.weight.data = torch.zeros(3)
    reference.expect_weights(model, toys.llama())
    return str(caught.value)


@pytest.mark.parametrize(("fsdp", "fault", "words"), [(1, "error", "mine"), (2, "shape", "lm_head.weight was changed")])
def test_an_edit_that_fails_on_one_rank_changes_nothing(on_ranks, fsdp, fault, words):
    assert all(words in message for message in on_ranks(failed_edit, fsdp, fault))


def head_on_rank_0(fsdp, with_gradients):
    """After an evaluation the root's weights are whole."""
    rig.start()
    model, hidden = jobs.shard(fsdp, toys.llama()), torch.ones(32, device=rig.device())
    with torch.no_grad():
        model(**toys.mine(toys.lm_batch(2)))
    with torch.set_grad_enabled(with_gradients):
        assert rig.rank() or torch.allclose(model.lm_head(hidden).cpu(), toys.llama().lm_head(hidden.cpu()))
    torch.distributed.barrier()


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("fsdp", BOTH)
def test_one_rank_may_call_a_part_whose_weights_are_whole(on_ranks, fsdp, with_gradients):
    on_ranks(head_on_rank_0, fsdp, with_gradients, collective_timeout=10)


def part_on_rank_0(fsdp):
    rig.start()
    model = jobs.shard(fsdp, toys.llama(use_cache=False))
    if rig.rank() == 0:
        with pytest.raises(fsdp_compat.FsdpCompatError, match="on every rank"), torch.no_grad():
            model.model(toys.tokens(1).to(rig.device()))
    model(**toys.mine(toys.lm_batch(2))).loss.backward()


@pytest.mark.parametrize("fsdp", BOTH)
def test_one_rank_that_calls_a_sharded_part_gets_an_error(on_ranks, fsdp):
    on_ranks(part_on_rank_0, fsdp, env={"FSDP_COMPAT_SAVE_WAIT": "0.5"})


def copy_of_a_part(fsdp):
    model = habits.sharded(fsdp, toys.llama(), ())[0]
    with pytest.raises(fsdp_compat.FsdpCompatError, match="whole FSDP unit"):
        copy.deepcopy(model.model)


@pytest.mark.parametrize("fsdp", BOTH)
def test_a_part_that_is_no_unit_cannot_be_copied(on_ranks, fsdp):
    on_ranks(copy_of_a_part, fsdp)


def merges_and_is_undone():
    from peft.tuners.lora import Linear

    stock = dict(vars(Linear))
    model = jobs.shard(1, toys.lora(toys.llama()), use_orig_params=True)
    model.merge_adapter()
    assert Linear.merge is not stock["merge"]
    fsdp_compat.undo()
    assert (Linear.merge, Linear.unmerge) == (stock["merge"], stock["unmerge"])


def test_undo_gives_peft_its_own_merge_back(on_ranks):
    on_ranks(merges_and_is_undone)


def copies_after_reentrant_checkpointing(fsdp):
    model, batch = toys.llama(use_cache=False), toys.lm_batch(4)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model = jobs.shard(fsdp, model.train())
    model(**toys.mine(batch)).loss.backward()
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    twin(**toys.mine(batch)).loss.backward()
    optimizer.step()
    return reference.expect_weights(twin, reference.sgd(toys.llama(), batch))


@pytest.mark.parametrize("fsdp", BOTH)
def test_a_copy_of_a_checkpointed_model_trains(on_ranks, fsdp):
    on_ranks(copies_after_reentrant_checkpointing, fsdp)


def loads_different_tensors():
    rig.start()
    model, state = jobs.shard(2, toys.llama()), toys.llama().state_dict()
    state["lm_head.weight"] += 1 + rig.rank()
    with pytest.raises(fsdp_compat.FsdpCompatError, match="different whole tensors"):
        model.load_state_dict(state)
    reference.expect_weights(model, toys.llama())


def test_ranks_that_load_different_tensors_are_refused(on_ranks):
    on_ranks(loads_different_tensors)
