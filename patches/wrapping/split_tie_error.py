"""Two hand-made units that hold one parameter each shard a copy of it, so the tie is lost and the copies train apart.

The units exist already and cannot be corrected, so the first pass that may train stops with an error. Delete this
patch when FSDP1 and FSDP2 refuse such a wrap and name both parameters.
"""

from typing import Any

from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import pairing
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import holders_of
from fsdp_compat.fsdp.states import UnitState, fsdp_version, param_groups
from fsdp_compat.fsdp.targets import FSDP1_INIT, FSDP2_GROUP, HAS_FSDP2
from fsdp_compat.fsdp.units import inner

CHECKED = "_fsdp_compat_ties_checked"
WAYS_OUT = {1: "pass an auto_wrap_policy instead", 2: "pass their modules to one fully_shard call as a list"}


def init_fsdp1_unit(original: Original, state: Any, fully_sharded_module: Any, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.wrapping import claims

    held = dict(claims.own_slots(fully_sharded_module))
    for slot, parameter in held.items():
        claims.check(parameter, slot)
    result = original(state, fully_sharded_module, *args, **kwargs)
    for slot in [slot for group in param_groups(state) for slot in holders_of(group) if slot in held]:
        claims.claim(held[slot], [slot])
    return result


def get_param_module_infos(original: Original, params: Any, *args: Any, **kwargs: Any) -> Any:
    from fsdp_compat.features.wrapping import claims

    infos = original(params, *args, **kwargs)
    for parameter, info in zip(params, infos, strict=True):
        slots = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        claims.check(parameter, slots[0])
        claims.claim(parameter, slots)
    return infos


def before_forward(state: UnitState, module: Any, *_: Any) -> None:
    import torch

    if CHECKED not in vars(state) and torch.is_grad_enabled() and (inner(module).training or pairing.live_optimizers()):
        from fsdp_compat.features.wrapping import claims

        claims.refuse_splits(module, WAYS_OUT[fsdp_version(state)])
        vars(state)[CHECKED] = True


PATCH = Patch(
    id="split-tie-error",
    fixes="a hand-made wrap that splits a trainable tie stops with an error that names both parameters",
    symptom="The head and the embedding were tied, and differ after training with hand-made units",
    after=(
        "hybrid-sync",
        "stale-after-eval",
    ),
    kind=Kind.STOP,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/83052",
    targets=(
        Wrap(FSDP1_INIT, "_init_param_handle_from_module", init_fsdp1_unit),
        Wrap(FSDP2_GROUP, "_get_param_module_infos", get_param_module_infos, when=HAS_FSDP2),
        *events.before_forward(before_forward),
        pairing.when_paired(lambda optimizer: None)[0],
    ),
)
