"""Sharding replaces a model's parameters, so an optimizer that was made earlier steps the old ones and trains nothing.

State that it has already, as Adagrad's, keeps the whole shape. Here both follow to the shards. Delete this patch when
FSDP keeps the parameter objects.
"""

import weakref
from typing import Any

from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features import replaced
from fsdp_compat.features.optimizers import pairing
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import own_modules
from fsdp_compat.fsdp.states import modules_of
from fsdp_compat.fsdp.targets import FSDP1_INIT, FSDP2_INIT, HAS_FSDP2
from fsdp_compat.fsdp.units import is_sharded

_early: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def remember(modules: Any) -> None:
    if optimizers := pairing.live_optimizers():
        _early.update({id(optimizer): optimizer for optimizer in optimizers})
        replaced.remember(modules)


def init_from_module(original: Original, state: Any, fully_sharded_module: Any, *args: Any, **kwargs: Any) -> Any:
    remember(own_modules(fully_sharded_module))
    return original(state, fully_sharded_module, *args, **kwargs)


def get_managed_states(original: Original, modules: Any, *args: Any, **kwargs: Any) -> Any:
    remember(modules)
    return original(modules, *args, **kwargs)


def follow(model: Any) -> None:
    if _early:
        from fsdp_compat.features.optimizers.following import follow_to_shards

        for optimizer in follow_to_shards(list(_early.values()), model, PATCH.id):
            del _early[id(optimizer)]


def prepare(original: Original, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    """A checkpoint may be loaded before the first forward pass."""
    if accelerator.distributed_type != "FSDP":
        return original(accelerator, *objects, **kwargs)
    for model in (each for each in objects if hasattr(each, "named_modules") and not is_sharded(each)):
        remember(model.modules())  # RAM-efficient loading replaces the parameters before FSDP sees them
    result = original(accelerator, *objects, **kwargs)
    for model in filter(is_sharded, result if len(objects) > 1 else [result]):
        follow(model)
    return result


PATCH = Patch(
    id="early-optimizer",
    fixes="an optimizer that was made before the model was sharded trains it",
    symptom="The loss does not fall and the weights do not move, or with Adagrad: KeyError: 'sum'",
    signatures=(r"KeyError: 'sum'",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        pairing.when_paired(lambda optimizer: None)[0],
        Wrap(FSDP1_INIT, "_init_param_handle_from_module", init_from_module),
        Wrap(FSDP2_INIT, "_get_managed_states", get_managed_states, when=HAS_FSDP2),
        *events.first_use(lambda root: follow(modules_of(root)[0])),
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare, when={"accelerate": Range()}),
    ),
)
