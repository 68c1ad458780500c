"""Modules that `fully_shard` refuses, though it could shard them or say what is wrong."""

import weakref
from typing import Any

from fsdp_compat.engine.errors import error_like
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import shards_of
from fsdp_compat.fsdp.states import param_groups, state_of
from fsdp_compat.fsdp.targets import FSDP2, FSDP2_PARAM
from fsdp_compat.fsdp.tensors import integers_as_parameters
from fsdp_compat.fsdp.units import class_name, is_fsdp2

HAS_INTEGERS = Demand()


def is_integer(tensor: Any) -> bool:
    return not tensor.dtype.is_floating_point and not tensor.dtype.is_complex


def shard_integers(original: Original, owner: Any, /, param: Any, *args: Any, **kwargs: Any) -> None:
    if not is_integer(param):
        return original(owner, param, *args, **kwargs)
    note(INTEGERS.id, "integer parameters are sharded, and never cast")
    HAS_INTEGERS.turn_on()
    with integers_as_parameters():
        return original(owner, param, *args, **kwargs)


def reshard_integers(original: Original, param: Any, /) -> None:
    if not is_integer(param.sharded_param):
        return original(param)
    with integers_as_parameters():
        return original(param)


def keep_integers(original: Original, param: Any, /, *args: Any, **kwargs: Any) -> None:
    original(param, *args, **kwargs)
    if is_integer(param.sharded_param):
        param.param_dtype = None


INTEGERS = Patch(
    id="integer-parameters",
    fixes="FSDP2 shards a frozen integer parameter, and mixed precision leaves it as it is",
    symptom="In fully_shard: RuntimeError: only Tensors of floating point dtype can require gradients",
    needs=("mixed-dtype-units",),
    after=("packed-weights",),
    cause="""
        FSDP2 makes each shard a trainable parameter before it copies the true flag, and an integer cannot be one.
        Mixed precision would then round the integers to floats. Here they stay frozen and keep their dtype. Delete
        this patch when torch before 2.16 is no longer supported.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range("2.6", "2.16")},
    upstream="https://github.com/pytorch/pytorch/issues/185239",
    targets=(
        Wrap(FSDP2_PARAM, "FSDPParam.__init__", shard_integers),
        Wrap(FSDP2_PARAM, "FSDPParam.to_sharded_post_forward", reshard_integers, demand=HAS_INTEGERS),
        Wrap(FSDP2_PARAM, "FSDPParam.init_dtype_attrs", keep_integers, demand=HAS_INTEGERS),
    ),
)


def shard_container(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    from torch import nn

    if not isinstance(module, nn.ModuleList | nn.ModuleDict) or type(module).forward is nn.Module.forward:
        return original(module, *args, **kwargs)
    note(CONTAINERS.id, "a container that has a forward is sharded as a unit")
    original([module], *args, **kwargs)
    return module


CONTAINERS = Patch(
    id="container-units",
    fixes="fully_shard takes a subclass of ModuleList or ModuleDict that has a forward",
    symptom="ValueError: fully_shard does not support containers that do not implement forward: ...",
    cause="""
        `fully_shard` refuses every ModuleList and ModuleDict, whether or not its class has a forward. It takes the
        same module in a list of one, so here it gets that. Delete this patch when torch before 2.16 is no longer
        supported.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range("2.6", "2.16")},
    upstream="https://github.com/pytorch/pytorch/pull/175033",
    targets=(Wrap(FSDP2, "fully_shard", shard_container),),
)


_units: "weakref.WeakSet[Any]" = weakref.WeakSet()


def unit_holding(tensor: Any) -> Any:
    for unit in filter(is_fsdp2, _units):
        if any(tensor is shard for group in param_groups(state_of(unit)) for shard in shards_of(group)):
            return unit
    return None


def explain_refusal(original: Original, owner: Any, /, param: Any, module_info: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(owner, param, module_info, *args, **kwargs)
    except Exception as error:
        if (unit := unit_holding(param)) is None:
            raise
        name = f"{class_name(module_info.module)}.{module_info.param_name}"
        note(SHARDED_TWICE.id, f"{name} is given to a second unit")
        raise error_like(
            type(error),
            f"{name} is already a shard of another FSDP unit, a {class_name(unit)}, and a parameter can lie in only "
            "one. If two modules share a submodule, call fully_shard on the submodule first. If they share only the "
            "parameter, pass both to one fully_shard call as a list. Always shard a module before its parent.",
        ) from error


SHARDED_TWICE = Patch(
    id="sharded-twice-error",
    fixes="fully_shard names the parameter that another unit has sharded already",
    symptom="In fully_shard: TypeError: Invariant encountered: value was None when it should not be",
    cause="""
        If two units hold one submodule, the second `fully_shard` takes the first one's shard for tensor parallelism,
        and fails to join the two meshes. The first unit cannot be taken back, so only the error is replaced. Delete
        this patch when torch names the parameter.
    """,
    kind=Kind.STOP,
    harm=Harm.CRASH,
    affects={"torch": Range("2.6")},
    upstream="https://github.com/pytorch/torchtitan/issues/2817",
    targets=(Wrap(FSDP2_PARAM, "FSDPParam.__init__", explain_refusal), *events.unit_made(_units.add)),
)
