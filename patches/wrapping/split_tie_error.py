"""Two hand-made units that hold one parameter each shard a copy of it, so the tie is lost and the copies train apart.

The units exist already and cannot be corrected, so the first pass with gradients stops with an error. Delete this
patch when FSDP1 and FSDP2 refuse such a wrap and name both parameters.
"""

import functools
from typing import Any

from fsdp_compat.record import Harm, Original, Patch, Range, Wrap, fsdp2_module


def init_fsdp1_unit(original: Original, state: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.toolkit.wrapping import claims

    held = dict(claims.own_slots(module))
    for slot, parameter in held.items():
        claims.check(parameter, slot)
    result = original(state, module, *args, **kwargs)
    if handle := getattr(state, "_handle", None):
        for info in (*handle.flat_param._param_infos, *handle.flat_param._shared_param_infos):
            if (slot := (info.module, info.param_name)) in held:
                claims.claim(held[slot], [slot])
    return result


def get_param_module_infos(original: Original, params: Any, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.toolkit.wrapping import claims

    infos = original(params, *args, **kwargs)
    for parameter, info in zip(params, infos, strict=True):
        slots = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        claims.check(parameter, slots[0])
        claims.claim(parameter, slots)
    return infos


def before_pass(way_out: str, original: Original, state: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if state._is_root is not False and CHECKED not in vars(state) and torch.is_grad_enabled():
        from fsdp_compat.toolkit.wrapping import claims

        claims.refuse_splits(module, way_out)
        vars(state)[CHECKED] = True
    return original(state, module, *args, **kwargs)


CHECKED = "_fsdp_compat_ties_checked"
before_fsdp1_pass = functools.partial(before_pass, "pass an auto_wrap_policy instead")
before_fsdp2_pass = functools.partial(before_pass, "pass their modules to one fully_shard call as a list")
FSDP2 = {"torch": Range("2.4")}
PATCH = Patch(
    id="split-tie-error",
    fixes="a hand-made wrap that splits a trainable tie stops with an error that names both parameters",
    symptom="The head and the embedding were tied, and differ after training with hand-made units",
    signatures=(
        r"are one trainable parameter, and this wrap puts them in different FSDP units",
        r"is shared with a parameter already managed by another FSDP group",
    ),
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/83052",
    targets=(
        Wrap("torch.distributed.fsdp._init_utils", "_init_param_handle_from_module", init_fsdp1_unit),
        Wrap(fsdp2_module("_fsdp_param_group"), "_get_param_module_infos", get_param_module_infos, when=FSDP2),
        Wrap("torch.distributed.fsdp._runtime_utils", "_root_pre_forward", before_fsdp1_pass),
        Wrap(fsdp2_module("_fsdp_state"), "FSDPState._root_pre_forward", before_fsdp2_pass, when=FSDP2),
    ),
)
