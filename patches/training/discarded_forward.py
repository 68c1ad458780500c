"""FSDP1 hangs the hook that reduces a unit's gradient on the autograd node of the unit's first forward pass.

With mixed precision each pass gets a node of its own. If the first is discarded, as when a batch with a bad loss is
skipped or a metric is computed outside `no_grad`, the next backward pass reduces nothing. Here the hook runs on the
earliest node that the backward pass reaches. Delete this patch when FSDP1 is no longer supported.
"""

import functools
from typing import Any

from fsdp_compat.problems import announce
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap

_NODES = "_fsdp_compat_nodes"  # each later pass's node and hook, since the last backward pass


def register_hook(original: Original, state: Any, handle: Any) -> None:
    import torch

    first = handle and getattr(handle.flat_param, "_post_backward_hook_state", None)
    original(state, handle)
    if not first:
        for _, hook in vars(handle).pop(_NODES, ()) if handle else ():
            hook.remove()
    elif len(first) == 2 and handle.flat_param.requires_grad and torch.is_grad_enabled():
        node = handle.flat_param.expand_as(handle.flat_param).grad_fn.next_functions[0][0]
        later = vars(handle).setdefault(_NODES, [])
        if node is not first[0] and not (later and node is later[-1][0]):
            later.append((node, node.register_hook(functools.partial(reduce_if_last, state, handle, len(later)))))


def reduce_if_last(state: Any, handle: Any, position: int, *unused: Any) -> None:
    import torch
    from torch.distributed.fsdp._runtime_utils import _post_backward_hook

    first: Any = getattr(handle.flat_param, "_post_backward_hook_state", None)
    earlier = [first, *vars(handle)[_NODES][:position]]
    if first and not any(torch._C._will_engine_execute_node(node) for node, _ in earlier):
        announce(PATCH.id, "gradients are reduced although an earlier forward pass had no backward pass")
        _post_backward_hook(state, handle, *unused)


PATCH = Patch(
    id="discarded-forward",
    fixes="with FSDP1's mixed precision, a forward pass that gets no backward pass does not spoil the next step",
    symptom="After a skipped batch or an evaluation outside no_grad, the next step has no gradients or wrong ones",
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(Wrap("torch.distributed.fsdp._runtime_utils", "_register_post_backward_hook", register_hook),),
)
