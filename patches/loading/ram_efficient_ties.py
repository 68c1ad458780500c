"""RAM-efficient loading under FSDP2 replaces every parameter twice, and calls `tie_weights` to mend the ties.

That method ties what the config says, not what was tied: it fails on peft's copies of a tied head, and a plain
nn.Module has none, so its ties are lost. A model built with `init_empty_weights` has lost them already, and gets
rank 0's. Delete this patch when accelerate restores the ties that it found.
"""

from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.overriding import overriding
from fsdp_compat.toolkit.ranks import from_every_rank
from fsdp_compat.toolkit.ties import Holder, find_ties, restore_ties
from fsdp_compat.toolkit.units import is_sharded


def prepare_model(original: Original, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        return original(accelerator, model, *args, **kwargs)
    if ties := find_ties(model):
        note(PATCH.id, "the ties that the model had are restored after loading")
    with overriding(model, {"tie_weights": lambda: restore_ties(ties)}):
        return original(accelerator, model, *args, **kwargs)


def prepare_all(original: Original, accelerator: Any, *objects: Any) -> Any:
    import torch

    models = [each for each in objects if isinstance(each, torch.nn.Module) and not is_sharded(each)]
    for model in models if accelerator.state.fsdp_plugin.cpu_ram_efficient_loading else ():
        before = set(model.parameters())
        for paths in from_every_rank([[holder.path for holder in tie] for tie in find_ties(model)])[0]:
            places = [(path, *path.rpartition(".")[::2]) for path in paths]
            restore_ties([[Holder(path, model.get_submodule(parent), name) for path, parent, name in places]])
        dropped = before - set(model.parameters())
        for group in (group for each in objects for group in getattr(each, "param_groups", ())):
            group["params"][:] = [parameter for parameter in group["params"] if parameter not in dropped]
    return original(accelerator, *objects)


PATCH = Patch(
    id="ram-efficient-ties",
    fixes="RAM-efficient loading under FSDP2 keeps exactly the ties that the model had",
    symptom=(
        "KeyError: \"attribute 'weight' already exists\"\n"
        "With RAM-efficient loading, the tied weights of a plain nn.Module drift apart"
    ),
    signatures=(r"attribute 'weight' already exists", r"FSDP2 mapping failed"),
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range("1.7"), "torch": Range("2.6")},
    collective="while the model is prepared: one small all-gather",
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_model),
        Wrap("accelerate.accelerator", "Accelerator._prepare_fsdp2", prepare_all, optional=True),
    ),
)
