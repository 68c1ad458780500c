"""A split tie stops a job only once its copies have trained apart."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.scenarios import jobs, reference, toys, tricky


def split_head(fsdp, model, **options):
    model.embedding = jobs.shard(fsdp, model.embedding, **options)
    for index, layer in enumerate(model.layers):
        model.layers[index] = jobs.shard(fsdp, layer, **options)
    return jobs.shard(fsdp, model, **options)


def no_optimizer_holds_it(fsdp):
    rig.start()
    alone = tricky.build("tied-head")
    model = split_head(fsdp, copy.deepcopy(alone))
    for net in (alone, model):
        optimizer = torch.optim.SGD(net.layers.parameters(), lr=0.1)
        for _ in range(3):
            net(**tricky.batch())["loss"].backward()
            optimizer.step()
            net.zero_grad()
    reference.expect_weights(model, alone)


def the_second_holder_never_runs():
    rig.start()
    alone = tricky.build("plain")
    alone.shared = nn.Embedding(toys.VOCAB, tricky.WIDTH)
    alone.shared.weight = alone.embedding.weight
    model = split_head(1, copy.deepcopy(alone), use_orig_params=True)
    tricky.train(model)
    want = reference.sgd(alone, tricky.batch(), steps=2)
    torch.testing.assert_close(model(**tricky.batch())["loss"], want(**tricky.batch())["loss"])
    assert not model.shared._forward_pre_hooks


def copies_are_averaged_after_both_steps():
    """With SGD that is one step at half the rate. Each rank holds other elements of the two copies."""
    rig.start()
    pair = [tricky.build("plain") for _ in range(2)]
    pair[1].head.weight = pair[0].embedding.weight
    models = [jobs.shard(1, model) for model in pair]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    for _ in range(5):
        for model, optimizer in zip(models, optimizers, strict=True):
            tricky.train(model, optimizer, steps=1)
        with FSDP.summon_full_params(models[0]), FSDP.summon_full_params(models[1]), torch.no_grad():
            pair[1].head.weight.copy_(pair[0].embedding.weight.lerp_(pair[1].head.weight, 0.5))


@pytest.mark.parametrize("disabled", ["", pytest.param("all", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("job", "args"),
    [
        (no_optimizer_holds_it, (1,)),
        pytest.param(no_optimizer_holds_it, (2,), marks=pytest.mark.stacks("v4.57")),
        (the_second_holder_never_runs, ()),
        (copies_are_averaged_after_both_steps, ()),
    ],
)
def test_a_right_job_is_not_stopped(on_ranks, job, args, disabled):
    on_ranks(job, *args, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)


def own_update_after_a_warm_up():
    rig.start()
    model, rates = split_head(1, tricky.build("tied-head")), [0, 0, 1e-4, 1e-4]
    with pytest.raises(FsdpCompatError, match=r"embedding\.weight and head\.weight"):
        while True:
            model(**toys.mine(tricky.batch()))["loss"].backward()
            rate = rates.pop(0)
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad, alpha=rate)
            model.zero_grad()
    return rates


def test_copies_that_part_late_and_without_an_optimizer_are_stopped(on_ranks):
    assert on_ranks(own_update_after_a_warm_up) == [[1e-4]] * 2


def one_model_after_the_other():
    rig.start()
    pair = [tricky.build("plain") for _ in range(2)]
    pair[1].head.weight = pair[0].embedding.weight
    first, second = (jobs.shard(2, model) for model in pair)
    tricky.train(first)
    with pytest.raises(FsdpCompatError, match=r"head\.weight of another"):
        tricky.train(second, steps=4)


def test_models_that_train_one_after_the_other_are_stopped(on_ranks):
    on_ranks(one_model_after_the_other)


def only_rank_0_has_the_tie():
    rig.start()
    model = split_head(1, tricky.build("plain" if rig.rank() else "tied-head"))
    if rig.rank():
        tricky.train(model)
    else:
        with pytest.raises(FsdpCompatError, match="splits the tie of"):
            tricky.train(model)
    dist.barrier()


@pytest.mark.long
def test_a_rank_that_alone_has_the_tie_does_not_hang(on_ranks):
    on_ranks(only_rank_0_has_the_tie, env={"FSDP_COMPAT_SAVE_WAIT": "3"}, collective_timeout=20)
