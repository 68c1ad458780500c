"""Before torch 2.13, FSDP2 does nothing for a unit that activation checkpointing runs again during backward.

The unit's inputs are not cast as they were the first time, so the recomputed tensors have other dtypes. If the unit ran
twice in the forward pass, its weights may also be sharded again by then. Delete this patch when torch 2.12 is no longer
supported.
"""

import functools
import sys
from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module
from fsdp_compat.toolkit.owners import param_groups


def pre_forward(original: Original, state: Any, module: Any, args: Any, kwargs: Any) -> Any:
    if state._training_state.name != "PRE_BACKWARD":
        return original(state, module, args, kwargs)
    note(PATCH.id, "a recomputed unit gets the weights and input dtypes of its first run")
    for group in param_groups(state):
        if not group.is_unsharded:
            group.unshard()
            group.wait_for_unshard()
    if state._mp_policy.cast_forward_inputs and state._mp_policy.param_dtype:
        # The first run's own helpers, which differ from release to release in the containers that they enter.
        home = sys.modules[original.__module__]
        walk = getattr(home, "tree_map", None) or home._apply_to_tensors
        args, kwargs = walk(functools.partial(home._cast_fp_tensor, state._mp_policy.param_dtype), (args, kwargs))
    return original(state, module, args, kwargs)


PATCH = Patch(
    id="checkpointing-recompute",
    fixes="gradient_checkpointing works under FSDP2 with mixed precision, and on a layer that runs twice",
    symptom="CheckpointError: saved metadata has dtype torch.bfloat16, and recomputed metadata torch.float32",
    signatures=(r"Recomputed values for the following tensors have different metadata",),
    harm=Harm.CRASH,
    affects={"torch": Range("2.4", "2.13.0")},
    upstream="https://github.com/pytorch/pytorch/issues/159359",
    targets=(Wrap(fsdp2_module("_fsdp_state"), "FSDPState._pre_forward", pre_forward),),
)
