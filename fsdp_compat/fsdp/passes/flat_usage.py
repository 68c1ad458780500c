"""Sees which parameters of an FSDP1 unit autograd reaches, although their gradients end up in one flat tensor."""

import functools
import weakref
from typing import Any

from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp.sharded_model import RECORD
from fsdp_compat.fsdp.states import ParamGroup


class Usage:
    """Sums up one unit's backward passes since its gradient was last reduced."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.flat_param = flat_param = handle.flat_param
        self.pieces = [piece for piece, is_padding in enumerate(flat_param._is_padding_mask) if not is_padding]
        self.unreached: set[int] | None = None  # None until a backward pass is seen
        self.had_gradient = False  # before the first of these passes
        self.dropped: set[int] = set()  # the parameters that the last reduction left without a gradient
        self.ever_dropped: set[int] = set()

    def take(self, shadow: bool) -> tuple[set[int], set[int]]:
        """Find the trainable parameters that add nothing to a reduction, and those of them with no earlier gradient."""
        had_gradient = self.has_gradient() if self.unreached is None else self.had_gradient
        if shadow:
            idle = set(range(len(self.pieces)))
        else:
            idle, self.unreached = self.unreached or set(), None
        if idle and (params := self.flat_param._params):
            idle = {position for position in idle if params[position].requires_grad}
        dropped, self.dropped = self.dropped, set()
        return idle, idle & dropped if had_gradient else set(idle)

    def drop_gradient(self, position: int) -> None:
        """The unit must keep its original parameters."""
        self.flat_param._params[position].grad, self.flat_param._is_grad_none_mask[position] = None, True
        self.ever_dropped.add(position)

    def keep_assigned_gradients(self) -> None:
        """The script may have given a dropped parameter a gradient, which later passes must add to."""
        assigned = {position for position in self.dropped if self.flat_param._params[position].grad is not None}
        self.dropped = self.dropped - assigned
        for position in assigned:
            self.flat_param._is_grad_none_mask[position] = False

    def has_gradient(self) -> bool:
        return self.flat_param.grad is not None or hasattr(self.flat_param, "_saved_grad_shard")


def track_usage(handle: ParamGroup) -> Usage:
    """A unit that has run before its root goes on with what it has seen."""
    record = vars(handle)[RECORD]
    record.usage = record.usage or Usage(handle)
    return record.usage


def usage_of(handle: ParamGroup) -> Usage:
    """A stand-in for a handle has the handle's."""
    return vars(handle)[RECORD].usage


def watch_views(original: Original, handle: Any, as_params: bool, *args: Any, **kwargs: Any) -> None:
    """The parameters that forward uses are pieces of one split, whose backward gets None for an unused piece."""
    original(handle, as_params, *args, **kwargs)
    if as_params:
        return
    usage = getattr(vars(handle).get(RECORD), "usage", None)
    if not usage or usage.handle._training_state.name != "FORWARD" or not usage.flat_param.requires_grad:
        return
    name, module, _ = usage.flat_param._param_infos[0]
    node = getattr(module, name).grad_fn
    while node is not None and not node.name().startswith("Split"):
        node = node.next_functions[0][0] if node.next_functions else None
    if node is not None:
        # The unit keeps the node alive, and the garbage collector cannot follow a cycle through autograd's graph.
        node.register_prehook(functools.partial(_see_gradients, weakref.ref(usage)))


def _see_gradients(reference: "weakref.ref[Usage]", gradients: tuple[Any, ...]) -> None:
    if (usage := reference()) is None:
        return
    unreached = {position for position, piece in enumerate(usage.pieces) if gradients[piece] is None}
    if usage.unreached is None:
        usage.unreached, usage.had_gradient = unreached, usage.has_gradient()
    else:
        usage.unreached &= unreached


def spans_in_shard(handle: Any, positions: set[int]) -> list[slice]:
    mine = [info for info in map(handle.flat_param._shard_param_infos.__getitem__, positions) if info.in_shard]
    return [slice(info.offset_in_shard, info.offset_in_shard + info.numel_in_shard) for info in mine]
