"""Lets a rank that has run out of batches repeat its last pass, so that the ranks with one more get its shards.

Once the ranks have evaluated a model that gathers in every pass, they meet before each further pass of it and before
accelerate's next collective. All of them must come to either on stock too. If they come for different things, stock
would hang, and those that came for the collective first join the pass.
"""

import dataclasses
import weakref
from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import announce
from fsdp_compat.fsdp.param_groups import has_shards, is_gathered
from fsdp_compat.fsdp.process_groups import Peers, peers_of
from fsdp_compat.fsdp.states import UnitState, groups_under, keeps_all_gathered
from fsdp_compat.fsdp.tensors import leaves
from fsdp_compat.ranks.meetings import agree
from fsdp_compat.ranks.votes import largest

ID = "uneven-validation"
_DONE = -1
_IF_ABSENT = (
    "They may have fewer batches. After such a loop, call one of accelerate's collectives first, such as "
    "wait_for_everyone, or run the loop inside fsdp_compat.gathered(model)."
)


@dataclasses.dataclass
class _Loop:
    peers: Peers
    passes: dict[Any, tuple[Any, Any, Any]]  # each model's latest, in the order of their first; models are held weakly
    is_repeating: bool = False


_loops: dict[tuple[int, ...], _Loop] = {}  # by the ranks that gather together


def remember_pass(root: UnitState, module: Module, args: Any, kwargs: Any) -> None:
    """The inputs may be plain on only some ranks, so they do not decide whether a rank comes to the meetings."""
    if _evaluates() and _gathers(root) and (peers := peers_of(root)) and peers.can_talk():
        peers = peers.within_replica()
        loop = _loops.setdefault(peers.shard_ranks(), _Loop(peers, {}))
        if _are_plain((args, kwargs)):
            loop.passes[weakref.ref(root)] = weakref.ref(module), args, kwargs
        else:
            loop.passes.setdefault(weakref.ref(root), (weakref.ref(module), None, None))


def before_pass(root: UnitState) -> None:
    for ranks, loop in list(_loops.items()):
        if weakref.ref(root) in loop.passes and not loop.is_repeating and _gathers(root):
            if _evaluates():
                _wanted(loop, list(loop.passes).index(weakref.ref(root)))
            else:
                del _loops[ranks]


def serve_the_others() -> None:
    """Call it ahead of a collective."""
    import torch

    for ranks, loop in sorted(_loops.items()):
        if loop.is_repeating:
            continue
        loop.is_repeating = True
        try:
            while (wanted := _wanted(loop, _DONE)) != _DONE:
                module, args, kwargs = list(loop.passes.values())[wanted]
                with torch.no_grad():
                    module()(*args, **kwargs)
        finally:
            del _loops[ranks]


def _wanted(loop: _Loop, request: int) -> int:
    """Find the number of the model that some rank is about to run."""
    if agree(loop.peers, "evaluation", request, _IF_ABSENT):
        return request
    from fsdp_compat.fsdp.user_hooks import watches_passes

    is_watched = any(watches_passes(model) for module, *_ in loop.passes.values() if (model := module()) is not None)
    lacks_inputs = [request == _DONE and args is None for _, args, _ in loop.passes.values()]
    wanted, has_hooks, *lacked = largest(loop.peers, [request, is_watched, *lacks_inputs])
    if has_hooks or lacked[wanted]:
        harm = "reach the model's forward hooks" if has_hooks else "need inputs that cannot be kept, such as a cache"
        raise FsdpCompatError(
            f"The ranks have different numbers of batches, and a repeated pass would {harm}. "
            "Run the loop inside fsdp_compat.gathered(model), or with even_batches=True."
        )
    announce(ID, "a rank that has run out of batches repeats its last pass for the others")
    return wanted


def _evaluates() -> bool:
    import torch

    return not torch.is_grad_enabled()


def _are_plain(inputs: Any) -> bool:
    """A cache is not: a repeated pass would change it, and it should not be kept alive."""
    return all(isinstance(leaf, str | int | float | None) or hasattr(leaf, "requires_grad") for leaf in leaves(inputs))


def _gathers(root: UnitState) -> bool:
    return not keeps_all_gathered(root) and not all(map(is_gathered, filter(has_shards, groups_under(root))))
