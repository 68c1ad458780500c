"""accelerate 1.6 finds an optimizer's FSDP2 shards by name, and compiling has put `_orig_mod.` before the new names.

Delete this patch when that release is no longer supported.
"""

from typing import Any

from fsdp_compat.engine.library_types import Accelerator
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap


def named_parameters(original: Original, accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    named = original(accelerator, *args, **kwargs)
    if not accelerator.is_fsdp2 or not any("_orig_mod." in name for name in named):
        return named
    note(PATCH.id, "the optimizer's parameters are found under their names from before compiling")
    return {name.replace("_orig_mod.", ""): value for name, value in named.items()}


PATCH = Patch(
    id="compiled-names",
    fixes="accelerate 1.6 prepares a model under FSDP2 with a dynamo back end",
    symptom="KeyError: 'model.embed_tokens.weight', in accelerator.prepare",
    signatures=(r"new_named_params\[n\](.*\n){1,3}.*KeyError: '\S*embed",),
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"accelerate": Range("1.6.0", "1.7.0")},
    upstream="https://github.com/huggingface/accelerate/issues/3554",
    targets=(Wrap("accelerate.accelerator", "Accelerator._get_named_parameters", named_parameters),),
)
