"""Under FSDP1 every parameter has one dimension, so groups chosen by `ndim` decay nothing.

With `use_orig_params=False` one flat parameter holds a unit's norms and matrices, which then share their settings. Here
code that builds an optimizer sees the true `ndim`, and the original parameters are kept where groups are known to need
them. Delete this patch when FSDP1 is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.messages import announce, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import pairing
from fsdp_compat.features.optimizers.probing import is_library_class
from fsdp_compat.fsdp import events, whole_dimensions
from fsdp_compat.fsdp.states import UnitState, fsdp_version
from fsdp_compat.fsdp.units import is_sharded


def state_made(state: UnitState) -> None:
    if fsdp_version(state) == 1:
        whole_dimensions.show(state, lambda: announce(PATCH.id, "parameter groups are chosen by the unsharded `ndim`"))


def forward_begun(root: UnitState, *_: Any) -> None:
    import torch

    if torch.is_grad_enabled():
        whole_dimensions.hide(root)


def paired(optimizer: Any) -> None:
    """What could not be prevented must at least be said."""
    groups = optimizer.param_groups
    refuse_misjudged(groups)
    unused = {group.get("weight_decay") for group in groups if not group["params"]}
    for group in (group for group in groups if unused - {group.get("weight_decay")}):
        counts = [{min(count, 2) for count in whole_dimensions.within(p)} - {0} for p in group["params"]]
        if {1, 2} in counts or (not group.get("weight_decay") and set().union(*counts) == {1, 2}):
            warn_once(
                "one parameter group is empty, and another has both the matrices and the norms or biases. FSDP1's "
                "parameters are flat: set use_orig_params=True, and group them by name or before the model is sharded"
            )


def refuse_misjudged(groups: list[Any]) -> None:
    """Matrices that `ndim` has put among the vectors, while a group with another decay is there for them."""
    decays = {g.get("weight_decay") for g in groups if any(map(whole_dimensions.was_misjudged, g["params"]))}
    for group in (group for group in groups if decays - {group.get("weight_decay")}):
        if all(min(whole_dimensions.within(parameter)) > 1 for parameter in group["params"]):
            raise FsdpCompatError(
                "The parameter groups were chosen by ndim, and with use_orig_params=False one flat parameter holds "
                "both matrices and norms or biases, so they would get the same weight decay. Set use_orig_params=True."
            )


def keep_originals(accelerator: Any, reason: str) -> None:
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if plugin and getattr(plugin, "fsdp_version", 1) == 1 and not plugin.use_orig_params:
        if "LOCAL" in str(plugin.state_dict_type):  # such checkpoints hold the flat parameters themselves
            return warn_once(f"set use_orig_params=True and another state_dict_type, since {reason}")
        announce(PATCH.id, f"use_orig_params is turned on, since {reason}")
        plugin.use_orig_params = True


def prepare(original: Original, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    models = [each for each in objects if hasattr(each, "named_modules")]
    if accelerator.distributed_type == "FSDP" and models and not any(map(is_sharded, models)):
        for optimizer in (each for each in objects if hasattr(each, "param_groups")):
            examine(accelerator, optimizer)
    return original(accelerator, *objects, **kwargs)


def examine(accelerator: Any, optimizer: Any) -> None:
    if sum(bool(group["params"]) for group in optimizer.param_groups) > 1:
        keep_originals(accelerator, "a flat parameter cannot lie in several of the optimizer's groups")
    elif is_library_class(optimizer, "Adafactor", "Muon"):
        keep_originals(accelerator, "the optimizer needs each parameter's shape")


def wrap_model(original: Original, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer calls it ahead of sharding, for training and for an evaluation that comes first."""
    if trainer.is_fsdp_enabled and not is_sharded(model):
        if trainer.optimizer is not None:
            examine(trainer.accelerator, trainer.optimizer)
        elif trainer.args.optim == "adafactor":
            keep_originals(trainer.accelerator, "the optimizer needs each parameter's shape")
        elif trainer.args.weight_decay:
            decayed = set(trainer.get_decay_parameter_names(model))
            if any(p.requires_grad and name not in decayed for name, p in model.named_parameters()):
                keep_originals(trainer.accelerator, "weight decay would reach the norms and biases in a flat parameter")
    return original(trainer, model, *args, **kwargs)


PATCH = Patch(
    id="parameter-groups",
    fixes="parameter groups, such as no decay on norms and biases, hold under FSDP1",
    symptom="With weight decay, FSDP1 trains differently from one process",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        *events.state_made(state_made),
        *events.forward_begun(forward_begun, only=1),
        *pairing.when_paired(paired),
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare, when={"accelerate": Range()}),
        Wrap("transformers.trainer", "Trainer._wrap_model", wrap_model, when={"transformers": Range()}),
    ),
)
