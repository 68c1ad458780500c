"""Stands in for the other ranks, which are taken to hold what this one holds."""

import os
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.rig.sim.hollow.ledger import Use
from fsdp_compat.rig.sim.hollow.tensors import block_of, has_values, readable, tensors_in


def join() -> None:
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (the import registers the back end)

    dist.init_process_group("fake", rank=0, world_size=int(os.environ["WORLD_SIZE"]), store=dist.HashStore())


def among_equal_ranks(operation: Any, args: Any, kwargs: Any) -> Any:
    """A broadcast or an all-reduce leaves rank 0's tensors as they are."""
    outputs, inputs = tensors_in(args[:1]), tensors_in(args[1:2])
    is_gather = "gather" in operation._opname
    if is_gather and len(inputs) == 1 and all(map(has_values, inputs + outputs)):
        if inputs[0].numel():
            for output in outputs:
                readable(output).view(-1, inputs[0].numel()).copy_(readable(inputs[0]).flatten().clone())
    elif inputs:
        for block in filter(None, map(block_of, outputs)):
            block.has_values = False
    if is_gather or "reduce_scatter" in operation._opname:
        for block in filter(None, map(block_of, inputs + outputs)):
            block.used_as(Use.GATHERED if is_gather else Use.GRADIENTS)
    # torch's fake group would write to the tensors, so it is only asked for a finished piece of work.
    group = next(value for value in args if isinstance(value, torch.ScriptObject))
    work = torch.ops.c10d.barrier(torch.empty(0), group, [], timeout=-1)
    return (args[0], work) if len(operation._schema.returns) == 2 else work
