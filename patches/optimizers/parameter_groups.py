"""Under FSDP1 every parameter has one dimension, so groups chosen by `ndim` decay nothing.

With `use_orig_params=False` one flat parameter holds a unit's norms and matrices, which then share their settings. Here
the original parameters are kept where groups are known to need them, and a job whose groups with decay have all come
out empty is stopped at its first step. Delete this patch when FSDP1 is no longer supported.
"""

import weakref
from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Accelerator, Module, Optimizer, Trainer
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import kinds, pairing
from fsdp_compat.features.optimizers.step_hooks import TIDYING, StepWatch
from fsdp_compat.features.optimizers.table import OptimizerRecord, record_of
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.param_groups import shards_of
from fsdp_compat.fsdp.sharded_model import live_models
from fsdp_compat.fsdp.tensors import is_compiling, is_dtensor, is_shard
from fsdp_compat.fsdp.units import is_sharded

# The names of each module's weights that Trainer does not decay, where they must stay in flat parameters all the same.
_spared: "weakref.WeakKeyDictionary[Module, set[str]]" = weakref.WeakKeyDictionary()


def group_added(optimizer: Optimizer) -> None:
    """Only groups that are made after the wrap have seen its slices."""
    record = record_of(optimizer)
    if not record.has_checked_groups and unused_decays(optimizer) and not any(map(is_dtensor, held_by(optimizer))):
        FIRST_STEPS.add(PATCH.id, record)
        marks.on_undo(PATCH.id, record, FIRST_STEPS.remove)


def before_step(optimizer: Optimizer, *_: Any) -> None:
    if not is_compiling() and (record := record_of(optimizer)) in FIRST_STEPS.owners():
        check_groups(optimizer)
        record.has_checked_groups = True
        FIRST_STEPS.finish(record)


FIRST_STEPS = StepWatch[OptimizerRecord](before_step)


def unused_decays(optimizer: Optimizer) -> set[bool]:
    """It holds True if all the groups with decay are empty, and False if all those without are."""
    groups = optimizer.param_groups
    return {bool(g.get("weight_decay")) for g in groups} - {bool(g.get("weight_decay")) for g in groups if g["params"]}


def check_groups(optimizer: Optimizer) -> None:
    if not (unused := unused_decays(optimizer)):
        return
    sliced = [
        [weight for weight in held if weight.slot and weight.slot.is_flattened]
        for parameter, held in pairing.weights_of(optimizer).items()
        if is_shard(parameter) and parameter.requires_grad
    ]
    matrices = [weight for held in sliced for weight in held if len(weight.shape) > 1]
    # A script may spare adapters alone, tables of biases or a head of two layers, by name.
    is_whole_model = len(matrices) < sum(map(len, sliced)) and sum(is_layer(w.holders[0][0]) for w in matrices) > 2
    if True in unused and is_whole_model and not leaves_out_empty_parts(optimizer):
        raise FsdpCompatError(
            "Nothing would be decayed: every parameter group with weight decay is empty, since under FSDP1 all "
            "parameters are flat. Choose the groups before the model is sharded, or by name with "
            "use_orig_params=True. If no decay is meant, set the empty group's weight_decay to 0, or leave it out."
        )
    # A script's own group without decay may be empty on one process too, so only Trainer's word counts.
    if False in unused and (spared := [weight for held in sliced for weight in held if is_spared(*weight.holders[0])]):
        raise FsdpCompatError(
            f"Trainer spares {spared[0].name} from weight decay, and it would be decayed with its flat parameter. Set "
            f"use_orig_params=True and a state_dict_type other than LOCAL_STATE_DICT. If that decay is meant, set "
            f"FSDP_COMPAT_DISABLE={PATCH.id}."
        )


def leaves_out_empty_parts(optimizer: Optimizer) -> bool:
    """Then a group may be empty on this rank alone."""
    held = set(held_by(optimizer))
    models = [{shard for group in model.groups for shard in shards_of(group)} for model in live_models()]
    return any(not p.numel() and p.requires_grad for shards in models if shards & held for p in shards - held)


def is_spared(module: Module, name: str) -> bool:
    return name in _spared.get(module, ())


def is_layer(module: Module) -> bool:
    layers = [("torch.nn", name) for name in ("Linear", "Conv1d", "Conv2d", "Conv3d")]
    return any(kinds.is_instance(module, *layer) for layer in (*layers, ("transformers.pytorch_utils", "Conv1D")))


def keep_originals(accelerator: Accelerator, reason: str) -> bool:
    """Return whether the optimizer will see the original parameters."""
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if plugin and getattr(plugin, "fsdp_version", 1) == 1 and not plugin.use_orig_params:
        if "LOCAL" in str(plugin.state_dict_type):  # such checkpoints hold the flat parameters themselves
            return False
        announce(PATCH.id, f"use_orig_params is turned on, since {reason}")
        plugin.use_orig_params = True
    return True


def prepare(original: Original, accelerator: Accelerator, *objects: Any, **kwargs: Any) -> Any:
    models = [each for each in objects if hasattr(each, "named_modules")]
    if accelerator.distributed_type == "FSDP" and models and not any(map(is_sharded, models)):
        for optimizer in (each for each in objects if hasattr(each, "param_groups")):
            examine(accelerator, optimizer)
    return original(accelerator, *objects, **kwargs)


def examine(accelerator: Accelerator, optimizer: Optimizer) -> None:
    if sum(bool(group["params"]) for group in optimizer.param_groups) > 1:
        keep_originals(accelerator, "a flat parameter cannot lie in several of the optimizer's groups")
    elif kinds.needs_whole_parameters(optimizer):
        keep_originals(accelerator, "the optimizer needs each parameter's shape")


def wrap_model(original: Original, trainer: Trainer, model: Module, *args: Any, **kwargs: Any) -> Any:
    """Trainer calls it ahead of sharding, for training and for an evaluation that comes first."""
    if trainer.is_fsdp_enabled and not is_sharded(model):
        if trainer.optimizer is not None:
            examine(trainer.accelerator, trainer.optimizer)
        elif trainer.args.optim == "adafactor":
            keep_originals(trainer.accelerator, "the optimizer needs each parameter's shape")
        elif trainer.args.weight_decay:
            spare_from_decay(trainer, model)
    return original(trainer, model, *args, **kwargs)


def spare_from_decay(trainer: Trainer, model: Module) -> None:
    decayed = set(trainer.get_decay_parameter_names(model))
    spared = [name for name, parameter in model.named_parameters() if parameter.requires_grad and name not in decayed]
    reason = "weight decay would reach the norms and biases in a flat parameter"
    if spared and not keep_originals(trainer.accelerator, reason):
        for path, _, name in (full_name.rpartition(".") for full_name in spared):
            _spared.setdefault(model.get_submodule(path), set()).add(name)


PATCH = Patch(
    id="parameter-groups",
    fixes="parameter groups, such as no decay on norms and biases, hold under FSDP1, or the job is stopped",
    symptom="With weight decay, FSDP1 trains differently from one process",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/mlfoundations/open_clip/pull/358",
    targets=(
        pairing.when_shards_added(group_added),
        *TIDYING,
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare, when={"accelerate": Range()}),
        Wrap("transformers.trainer", "Trainer._wrap_model", wrap_model, when={"transformers": Range()}),
    ),
)
