"""RAM-efficient loading under FSDP2 replaces every parameter twice, and calls `tie_weights` to mend the ties.

That method ties what the config says, not what was tied: it fails on peft's copies of a tied head, and a plain
nn.Module has none, so its ties are lost. Delete this patch when accelerate restores the ties that it found.
"""

from typing import Any

from fsdp_compat.problems import note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.overriding import overriding
from fsdp_compat.toolkit.ties import find_ties, restore_ties


def prepare_model(original: Original, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        return original(accelerator, model, *args, **kwargs)
    if ties := find_ties(model):
        note(PATCH.id, "the ties that the model had are restored after loading")
    with overriding(model, {"tie_weights": lambda: restore_ties(ties)}):
        return original(accelerator, model, *args, **kwargs)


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
    targets=(Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_model),),
)
