"""Lets the parameters of one FSDP2 group differ in dtype, as they are stored and as they are gathered."""

import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.record import Demand, Original, Range, Wrap
from fsdp_compat.fsdp.targets import FSDP2_COLLECTIVES
from fsdp_compat.fsdp.tensors import local_part

GRADIENTS_DIFFER = Demand()  # some group's gradients may have several dtypes
trains = operator.attrgetter("sharded_param.requires_grad")
_signature = functools.lru_cache(maxsize=1)(inspect.signature)


def gather_in_fp32(group: Any, is_chosen: Callable[[Module, str], bool]) -> list[tuple[Module, str]]:
    """Exempt the chosen fp32 parameters from the cast to 16 bits, before the first gather. Returns their holders."""
    import torch

    holders = []
    for param in group.fsdp_params:
        is_narrowed = param.orig_dtype is torch.float32 and param.param_dtype in (torch.bfloat16, torch.float16)
        gathers_itself = hasattr(local_part(param.sharded_param), "fsdp_pre_all_gather")
        holder = param._module_info.module, param._module_info.param_name
        if is_narrowed and not gathers_itself and is_chosen(*holder):
            param.param_dtype = None
            holders.append(holder)
            GRADIENTS_DIFFER.turn_on()
    return holders


def stored_in_16_bits(groups: list[Any]) -> dict[Any, Any]:
    """Map each parameter whose shard is that narrow to its group."""
    return {
        param: group
        for group in groups
        for param in group.fsdp_params
        if param.sharded_param.is_floating_point() and param.sharded_param.element_size() == 2
    }


def store_in_fp32(group: Any, param: Any) -> Any:
    """Widen a shard of a group that is not gathered. Returns it, as the same object, which an optimizer may hold."""
    shard = param.sharded_param
    shard.data = wide = shard.detach().float()
    shard._local_tensor, shard._spec = wide._local_tensor, wide._spec
    param.reset_sharded_param()
    param.init_dtype_attrs(group.mp_policy)
    GRADIENTS_DIFFER.turn_on()
    return shard


def reduce_like(group: Any, param: Any) -> None:
    """Before torch 2.15 a group has one dtype for its shards' gradients, and one for their reduction."""
    group._orig_dtype, group._reduce_dtype = param.orig_dtype, param.reduce_dtype


def _reduce_each_dtype(
    original: Original, params: list[Any], gradients: list[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Reduce once for each pair of stored and gathered dtype. Every rank finds the same pairs in the same order."""
    parts: dict[tuple[Any, Any], tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for param in params:
        members, theirs = parts[param.orig_dtype, param.param_dtype or param.orig_dtype]
        members.append(param)
        theirs.append(gradients.pop(0))  # FSDP frees them by emptying the list that it is given
    call = _signature(original).bind(params, gradients, *args, **kwargs)
    # What hybrid sharding has summed so far. FSDP only hands it back, so it may be a table with a sum for each part.
    earlier = call.arguments["partial_reduce_output"]
    sums = earlier if isinstance(earlier, dict) else dict.fromkeys(parts, earlier)
    results = []
    for dtypes, (members, theirs) in parts.items():
        call.arguments.update(
            orig_dtype=members[0].orig_dtype,
            reduce_dtype=members[0].reduce_dtype,
            partial_reduce_output=sums.get(dtypes),
        )
        *result, sums[dtypes] = original(members, theirs, *call.args[2:], **call.kwargs)
        results.append(result)
    waiting = {dtypes: partial for dtypes, partial in sums.items() if partial is not None}
    return *map(_joined, zip(*results, strict=True)), waiting or None


def _joined(values: tuple[Any, ...]) -> Any:
    """FSDP keeps the buffers only so that they stay alive. An event of the last reduction stands for all."""
    import torch

    return values if torch.is_tensor(values[-1]) else values[-1]


# Each patch that turns `GRADIENTS_DIFFER` on has this in its record. Later releases reduce such a mix themselves.
REDUCTION = Wrap(
    FSDP2_COLLECTIVES,
    "foreach_reduce",
    _reduce_each_dtype,
    when={"torch": Range("2.4", "2.15.0")},
    arguments=("orig_dtype", "reduce_dtype", "partial_reduce_output"),
    demand=GRADIENTS_DIFFER,
)
