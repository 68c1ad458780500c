"""Lets a rank whose loader has ended repeat its last pass, so that the ranks with one more batch get its shards.

From the last batch that all ranks have, they meet in the store before each pass and each of accelerate's collectives.
That lasts until all come for the collective. Jobs whose loaders are even never meet.
"""

import dataclasses
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.messages import note
from fsdp_compat.fsdp.param_groups import has_shards, is_gathered
from fsdp_compat.fsdp.states import UnitState, groups_under, keeps_all_gathered
from fsdp_compat.ranks.rendezvous import WAIT, Meeting, limits, rendezvous

ID = "uneven-validation"


@dataclasses.dataclass
class _Loop:
    passes: list[tuple[Any, Any, Any]] = dataclasses.field(default_factory=list)  # of this rank's latest batch
    is_ending: bool = False  # the batches that every rank has are used up
    is_repeating: bool = False
    repeated: int = 0


_loop: _Loop | None = None


def begin_batch() -> None:
    global _loop
    _loop = _Loop()


def end_common_batches() -> None:
    global _loop
    if _loop and _loop.passes:
        _loop.is_ending = True
    else:  # no sharded model was evaluated
        _loop = None


def before_pass(root: UnitState, module: Any, args: Any, kwargs: Any) -> None:
    import torch

    global _loop
    if _loop is None or _loop.is_repeating:
        return
    if torch.is_grad_enabled() and module.training:
        _loop = None
    elif not _loop.is_ending:
        _loop.passes.append((module, args, kwargs))
    elif _gathers(root):
        _meet("pass")


def serve_the_others() -> None:
    """Ahead of a collective."""
    import torch

    global _loop
    if _loop is None or not _loop.is_ending or _loop.is_repeating:
        return
    loop = _loop
    while _meet("done") is Meeting.DIFFERED:
        note(ID, "a rank that has run out of batches repeats its last pass for the others")
        module, args, kwargs = loop.passes[loop.repeated % len(loop.passes)]
        loop.is_repeating, loop.repeated = True, loop.repeated + 1
        try:
            with torch.no_grad():
                module(*args, **kwargs)
        finally:
            loop.is_repeating = False
    _loop = None


def _gathers(root: UnitState) -> bool:
    groups = list(filter(has_shards, groups_under(root)))
    return bool(groups) and not (keeps_all_gathered(root) and all(map(is_gathered, groups)))


def _meet(topic: str) -> Meeting:
    limit = limits()[0]
    meeting = rendezvous("evaluation-end").meet(lambda waited, _: waited < limit, topic)
    if meeting is Meeting.MISSED:
        raise FsdpCompatError(
            f"The ranks have different numbers of batches, and some did not come back within {limit:.0f} s. After such "
            "a loop, call one of accelerate's collectives first, such as wait_for_everyone, or run the loop inside "
            f"fsdp_compat.gathered(model). If those ranks are only slow, set {WAIT} to more seconds."
        )
    return meeting
