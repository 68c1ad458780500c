"""Trainer's checkpoints of a model that `from_pretrained` has sharded. Every function here is a collective.

The weights are in `save_pretrained`'s files, and the optimizer is in accelerate's `optimizer.bin`.
"""

import functools
import inspect
from pathlib import Path
from typing import Any

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module, Trainer
from fsdp_compat.features.checkpoints.files import OPTIMIZER, Place
from fsdp_compat.features.checkpoints.optimizers import OptimizerState
from fsdp_compat.features.checkpoints.reading import WholeSource, as_rank_0_sees, first_existing
from fsdp_compat.features.checkpoints.weights import MODEL_FILES, Weights
from fsdp_compat.features.optimizers.pairing import unwrapped
from fsdp_compat.fsdp import user_hooks
from fsdp_compat.fsdp.dcp import SCHEDULED_BY_GROUP
from fsdp_compat.fsdp.weights.index import Layout
from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy
from fsdp_compat.ranks.agreement import failing_together, on_any_rank

_SCHEDULER = "scheduler.pt"


def load_weights(model: Module, folder: Path) -> bool:
    """Return False to leave the load to Trainer: the folder has only an adapter, or the user's hooks must run."""
    found = first_existing(folder / name for name in MODEL_FILES)
    if found is None or on_any_rank(user_hooks.takes_part_in_saving(model) or user_hooks.edits_what_is_loaded(model)):
        return False
    layout = Layout(model)
    weights = Weights(layout)
    if weights.is_peft:
        return False
    unsaved = set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    source = WholeSource(found[0], layout.device, functools.partial(_under_model_keys, layout))
    weights.load_from(source, [weight for weight in layout.weights if unsaved.isdisjoint(weight.names)])
    return True


def _under_model_keys(layout: Layout, saved: dict[str, Any]) -> dict[str, Any]:
    """`save_pretrained` undoes what `from_pretrained` did to the keys, such as joining experts. Runs on rank 0."""
    conversions = getattr(layout.model, "_weight_conversions", None)
    if not conversions:
        return saved
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    model = UnshardedCopy(layout).model
    settings = LoadStateDictConfig(weight_mapping=conversions, dtype=model.dtype)
    has_plan = "tp_plan" in inspect.signature(convert_and_load_state_dict_in_model).parameters  # in older releases
    convert_and_load_state_dict_in_model(model, saved, settings, **({"tp_plan": None} if has_plan else {}))
    return {key: value for key, value in model.state_dict().items() if not value.is_meta}


def save_optimizer(trainer: Trainer, folder: Path) -> None:
    place = Place(folder, OPTIMIZER, 0, sharded=False)
    state = OptimizerState.among([Layout(trainer.model)], trainer.optimizer, place)
    if state is None or not state.save(place):
        raise _unknown(trainer, "saved", "Pass save_only_model=True")
    with failing_together(f"writing {folder / _SCHEDULER} failed"):
        if trainer.args.should_save:
            torch.save(trainer.lr_scheduler.state_dict(), folder / _SCHEDULER)


def load_optimizer(trainer: Trainer, folder: Path) -> bool:
    """Return False if the folder has no optimizer in accelerate's formats."""
    place = Place(folder, OPTIMIZER, 0, sharded=False)
    if first_existing(place.paths) is None:
        return False
    read = functools.partial(torch.load, folder / _SCHEDULER, map_location="cpu", weights_only=True)
    schedule = as_rank_0_sees(read, f"reading {folder / _SCHEDULER} failed")
    state = OptimizerState.among([Layout(trainer.model)], trainer.optimizer, place)
    if state is None or not state.load(place):
        raise _unknown(trainer, "loaded", "Start a new run from the checkpoint's weights")
    for key in SCHEDULED_BY_GROUP:  # Trainer makes a group for each mesh, so another layout has other groups
        if isinstance(schedule.get(key), list):
            schedule[key] = [schedule[key][at or 0] for at in state.loaded_groups]
    trainer.lr_scheduler.load_state_dict(schedule)
    return True


def _unknown(trainer: Trainer, verb: str, way_out: str) -> FsdpCompatError:
    return FsdpCompatError(
        f"The state of {type(unwrapped(trainer.optimizer)).__name__} cannot be {verb} for a model that "
        f"from_pretrained has sharded. {way_out}, or use one of torch's own optimizers."
    )
