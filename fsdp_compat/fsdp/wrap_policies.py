"""torch's wrap policies as plain functions. Imports no torch at the top."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from fsdp_compat.engine.library_types import Module


def by_class(classes: Iterable[type]) -> Callable[..., bool]:
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    return functools.partial(transformer_auto_wrap_policy, transformer_layer_cls=set(classes))


def is_function(policy: Any) -> bool:
    return not hasattr(policy, "_run_policy")


def may_count_weights(policy: Any) -> bool:
    """Is this a function that torch tells each module's size, and not the one that goes by class alone?"""
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    return is_function(policy) and getattr(policy, "func", None) is not transformer_auto_wrap_policy


def as_function(policy: Any, model: Module) -> Callable[..., bool]:
    """Give a policy object, such as a ModuleWrapPolicy, the older form of a function."""
    if is_function(policy):
        return policy
    picked = policy._run_policy(model, set(), {})
    return lambda module, recurse, nonwrapped_numel: recurse or module in picked


def any_of(*policies: Callable[..., bool]) -> Callable[..., bool]:
    from torch.distributed.fsdp.wrap import _or_policy

    return functools.partial(_or_policy, policies=policies)


def checkpoint_each(model: Module, classes: tuple[type, ...]) -> None:
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, classes))
