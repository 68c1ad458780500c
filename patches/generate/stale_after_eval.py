"""FSDP keeps the root gathered after a forward pass, for the backward pass to free. An evaluation has none.

The next pass then reuses that copy, though the shards may have moved on, and under FSDP2 `parameters()` returns the
copy, in low precision and with no gradients. Code may still read the root just after the pass, so this patch frees the
copy only when it could next be mistaken for the weights. Delete it when torch frees it after a pass with no gradients.
"""

import contextlib
import functools
from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module
from fsdp_compat.toolkit.overriding import ordinary_tensors, overriding
from fsdp_compat.toolkit.owners import is_lent, param_groups

LEFTOVERS = "_fsdp_compat_leftovers"  # an ExitStack that frees them


def _evaluates(state: Any) -> bool:
    import torch

    return not torch.is_grad_enabled() and not is_lent(state) and LEFTOVERS not in vars(state)


def _free(root: Any) -> None:
    if LEFTOVERS in vars(root) and not is_lent(root):
        note(PATCH.id, "weights that an evaluation left gathered are freed")
        with ordinary_tensors():
            vars(root).pop(LEFTOVERS).close()


def fsdp1_lazy_init(original: Original, state: Any, root_module: Any) -> Any:
    # Forward passes, summon_full_params and state dicts all begin here.
    if state._is_root and state.training_state.name == "IDLE":
        _free(state)
    return original(state, root_module)


def fsdp1_root_pre_forward(original: Original, state: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(state, *args, **kwargs)
    if state._is_root and _evaluates(state):
        vars(state)[LEFTOVERS] = leftovers = contextlib.ExitStack()
        for handle in state._all_handles:
            if handle.needs_unshard():  # the others wait for a backward pass
                leftovers.callback(_free_fsdp1, handle)
    return result


def _free_fsdp1(handle: Any) -> None:
    if handle._training_state.name == "IDLE" and not handle._skipped_use_sharded_views and not handle.needs_unshard():
        handle._free_unsharded_flat_param()
        handle._prefetched = False


def _free_fsdp2(state: Any) -> None:
    context = state._state_ctx
    if context.iter_forward_root is None and context.all_states:
        _free(context.all_states[0])


def fsdp2_lazy_init(original: Original, state: Any) -> None:
    if state._is_root:
        _free_fsdp2(state)
    original(state)


def fsdp2_unshard(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    _free_fsdp2(module._get_fsdp_state())  # what the user gathers is theirs to free
    return original(module, *args, **kwargs)


def fsdp2_root_pre_forward(original: Original, state: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(state, module, *args, **kwargs)
    if state._is_root and _evaluates(state):
        vars(state)[LEFTOVERS] = leftovers = contextlib.ExitStack()
        groups = [group for unit in state._state_ctx.all_states for group in param_groups(unit) if group.is_sharded]
        kept = [group for group in groups if not group._reshard_after_forward or group._use_post_forward_mesh]
        for group in kept:
            leftovers.callback(group._to_sharded)
        versions = [(p.sharded_param, p.sharded_param._version) for group in kept for p in group.fsdp_params]
        names = ("parameters", "named_parameters", "named_modules")
        walks = {name: functools.partial(_walk, getattr(module, name), state, versions) for name in names}
        leftovers.enter_context(overriding(module, walks))
    return result


def _walk(method: Original, state: Any, versions: list[tuple[Any, int]], /, *args: Any, **kwargs: Any) -> Any:
    import torch

    if torch.is_grad_enabled() or any(shard._version != version for shard, version in versions):
        _free_fsdp2(state)
    return method(*args, **kwargs)


_FSDP1, _FSDP2 = "torch.distributed.fsdp._runtime_utils", {"torch": Range("2.4")}
_API = ("torch.distributed.fsdp._fully_shard._fully_shard", "torch.distributed._composable.fsdp.fully_shard")
PATCH = Patch(
    id="stale-after-eval",
    fixes="an evaluation leaves no gathered copy for a later step or save to read",
    symptom="Training differs when the model is evaluated before optimizer.step(), or its embedding stops learning",
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="the root is gathered again for each pass that follows one without gradients",
    targets=(
        Wrap(_FSDP1, "_lazy_init", fsdp1_lazy_init),
        Wrap(_FSDP1, "_root_pre_forward", fsdp1_root_pre_forward),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState._lazy_init", fsdp2_lazy_init, when=_FSDP2),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState._root_pre_forward", fsdp2_root_pre_forward, when=_FSDP2),
        Wrap(_API, "FSDPModule.unshard", fsdp2_unshard, when=_FSDP2),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/149029",
)
