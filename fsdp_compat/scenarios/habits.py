"""Runs a loop of the user's own on a sharded model and on one process, and compares the weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys, uneven_use

Step = Callable[[Any, toys.Batch, int], object]  # (the model, its rows, the step's number); it calls backward


def sharded(fsdp: int, model: Any, flags: tuple[str, ...], *blocks: type) -> tuple[Any, Any]:
    """The model and an optimizer. Flags: accelerate, or those of `uneven_use.options` for torch's own wrap."""
    if "accelerate" in flags:
        return jobs.prepare(model)[1:]
    model = jobs.shard(fsdp, model, *blocks, **uneven_use.options(fsdp, flags))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def start(fsdp: int, flags: tuple[str, ...]) -> None:
    if "accelerate" in flags:
        jobs.launch(fsdp, use_orig_params="flat" not in flags)
    else:
        rig.start()


def expect_as_alone(fsdp: int, model: Any, step: Step, flags: tuple[str, ...], *blocks: type) -> str:
    """Call `start` first."""
    batch, alone = toys.lm_batch(2 * rig.world()), copy.deepcopy(model).to(rig.device())
    pairs = (alone, torch.optim.SGD(alone.parameters(), lr=0.1)), sharded(fsdp, model, flags, *blocks)
    for (trained, optimizer), rows in zip(pairs, (toys.on_device(batch), toys.mine(batch)), strict=True):
        for number in range(3):
            step(trained, rows, number)
            optimizer.step()
            optimizer.zero_grad()
    return reference.expect_weights(pairs[1][0], alone, tolerance=5e-3 if "bf16" in flags else 1e-4)
