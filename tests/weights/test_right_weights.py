"""Jobs that use a sharded model's weights and are right on stock libraries stay right, and cost no more."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import habits, jobs, sampling, toys


def rows():
    return toys.mine(toys.lm_batch(2))


def llama():
    return toys.llama(use_cache=False).to(rig.device())


def shard(fsdp, model, **options):
    return jobs.shard(fsdp, model, **options, **({"use_orig_params": True} if fsdp == 1 else {}))


def built_in_inference_mode(fsdp):
    with torch.inference_mode():
        want, model = llama()(**rows()).logits, shard(fsdp, llama())
        for _ in range(2):
            torch.testing.assert_close(model(**rows()).logits, want)


def given_weights(fsdp):
    model, weight = shard(fsdp, llama()), torch.rand(toys.VOCAB, 32, device=rig.device())
    model(**rows()).loss.backward()
    torch.testing.assert_close(torch.func.functional_call(model.lm_head, {"weight": weight}, weight), weight @ weight.T)


def rank_0_looks_inside(fsdp):
    def step(model, batch, number):
        with torch.no_grad():
            model(**batch)
        if rig.rank() == 0 and fsdp == 2:
            model.model.embed_tokens(batch["input_ids"])
        features = []
        with model.model.layers[0].mlp.register_forward_hook(lambda *call: features.append(call[2])):
            loss = model(**batch).loss
        if rig.rank() == 0:
            torch.autograd.grad(features[0].sum(), features[0])
            if fsdp == 2:
                torch.autograd.grad(model.lm_head(features[0]).sum(), features[0])
        loss.backward()

    habits.expect_as_alone(fsdp, llama(), step, ("zero2",) * (fsdp == 2))


def rank_0_lists_whole_weights(fsdp):
    """Nothing tells this from a loop that looks for gradients, so `parameters()` must give what it does on stock."""
    model = shard(fsdp, llama(), reshard_after_forward=False)
    model(**rows()).loss.backward()
    with torch.no_grad():
        model(**rows())
    assert rig.rank() or all(map(torch.equal, model.parameters(), llama().parameters()))


def pickled(fsdp):
    model = toys.lora(llama())
    model.recurrent = nn.LSTM(2, 2, device=rig.device())
    wrapper = FSDP(model, use_orig_params=True, device_id=rig.device())
    layer = model.base_model.model.model.layers[0]
    with layer.mlp.register_forward_hook(lambda *_: None):
        wrapper(**rows()).loss.backward()
    plain = FSDP(nn.Linear(2, 2), use_orig_params=True, device_id=rig.device())
    with FSDP.summon_full_params(wrapper), FSDP.summon_full_params(plain):
        assert b"fsdp_compat" not in pickle.dumps([layer, model.recurrent, plain.module])


def full_precision_evaluation(fsdp):
    options = sampling.bf16(1) | sampling.kept_after_forward(1) | {"use_orig_params": True}
    model = jobs.shard(1, llama(), **options)
    model(**rows())
    with torch.no_grad():
        assert model.eval()(**rows()).logits.dtype is torch.float32


def collectives_of_evaluation(fsdp):
    """Nothing but a vote on the shards' values would tell these passes from those after an edit through `.data`."""
    model, group = shard(fsdp, llama()), dist.group.WORLD
    model(**rows()).loss.backward()  # the first step may cost more
    for number in range(3):
        if number == 1:
            before = group._get_sequence_number_for_group()
        with torch.no_grad():
            model(**rows())
    model(**rows()).loss.backward()
    return group._get_sequence_number_for_group() - before


def run_all(fsdp):
    rig.start()
    own = {1: (pickled, full_precision_evaluation), 2: (rank_0_lists_whole_weights,)}[fsdp]
    for job in (built_in_inference_mode, given_weights, rank_0_looks_inside, *own):
        job(fsdp)
    return collectives_of_evaluation(fsdp)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_they_stay_right(on_ranks, fsdp):
    stock, patched = (
        on_ranks(run_all, fsdp, env={"FSDP_COMPAT_DISABLE": off, "FSDP_USE_FULL_PREC_IN_EVAL": "1"})
        for off in ("all", "")
    )
    assert stock == patched


def mistaken_loads():
    rig.start()
    model, state = shard(2, llama()), llama().state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict({"lm_head.weight": state["lm_head.weight"].chunk(2)[0]}, strict=False)
    if rig.rank() == 0:
        with pytest.raises(fsdp_compat.FsdpCompatError, match="on every rank"):
            model.load_state_dict(state)
    dist.barrier()


def test_a_mistaken_load_raises(on_ranks):
    on_ranks(mistaken_loads, env={"FSDP_COMPAT_SAVE_WAIT": "0.5"})


def copied_settings(fsdp):
    rig.start()
    model = llama()
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model = jobs.shard(fsdp, model, type(model.model.layers[1]))
    for unit in units.units(model):
        unit.set_gradient_divide_factor(4.0) if fsdp == 2 else setattr(unit, "_gradient_postdivide_factor", 4.0)
        if fsdp == 2:
            unit.set_force_sum_reduction_for_comms(True)
    twin = copy.deepcopy(model)
    assert list(map(type, twin.modules())) == list(map(type, model.modules()))
    for each in (model, twin):
        each(**rows()).loss.backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True))
    model.set_all_reduce_hook(print) if fsdp == 2 else model.register_comm_hook(None, print)
    with pytest.raises(fsdp_compat.FsdpCompatError, match="communication hook"):
        copy.deepcopy(model)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_copy_has_the_models_settings_or_is_refused(on_ranks, fsdp):
    on_ranks(copied_settings, fsdp)
