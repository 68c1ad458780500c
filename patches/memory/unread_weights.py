"""Since transformers 5.23 every rank reads the weights in spite of RAM-efficient loading.

That is free while they stay mapped, and a whole copy on each rank once the dtype is converted. Then the other ranks
here read them only if they are used before FSDP sends rank 0's. Delete this patch when transformers skips the read.
"""

import contextvars
import sys
from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap

LIBRARY, HOME = "transformers.modeling_utils", "fsdp_compat.features.unread_weights"
_skipped: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("skipped", default=None)


def from_pretrained(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    library = sys.modules[LIBRARY]
    if not library.is_fsdp_enabled() or library.is_local_dist_rank_0() or kwargs.get("output_loading_info"):
        return original(cls, *args, **kwargs)
    skipped: list[Any] = []
    token = _skipped.set(skipped)
    try:
        model = original(cls, *args, **kwargs)
    finally:
        _skipped.reset(token)
    if skipped:
        sys.modules[HOME].read_on_use(model, lambda: original(cls, *args, **kwargs))
    return model


def load(
    original: Original, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    skipped = _skipped.get()
    is_plain = state_dict is None and not load_config.is_quantized and not load_config.device_map
    # A buffer's use would not be noticed.
    if (
        skipped is None
        or not is_plain
        or model.state_dict().keys() - dict(model.named_parameters(remove_duplicate=False))
    ):
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    if not is_converted(checkpoint_files, model.dtype) or getattr(load_config, "device_mesh", None):
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    from torch import nn

    from fsdp_compat.features.unread_weights import untouched_zeros

    note(PATCH.id, "with RAM-efficient loading, only each machine's first rank converts the weights")
    info, *rest = original(model, {}, None, load_config, *args, **kwargs)
    info.missing_keys &= model.all_tied_weights_keys.keys()
    for module in model.modules():
        for name, blank in list(module.named_parameters(recurse=False)):
            module._parameters[name] = nn.Parameter(untouched_zeros(blank), blank.requires_grad)
    skipped.append(model)
    return info, *rest


def is_converted(files: Any, dtype: Any) -> bool:
    from safetensors import safe_open

    if not files or not files[0].endswith(".safetensors"):
        return False
    with safe_open(files[0], "pt") as file:
        stored = {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return {"torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}.get(str(dtype)) not in stored


def prepare(original: Original, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if HOME in sys.modules and plugin and plugin.cpu_ram_efficient_loading and not plugin.ignored_modules:
        for model in (each for each in objects if hasattr(each, "named_modules")):
            sys.modules[HOME].leave_unread(model.parameters())
    return original(accelerator, *objects, **kwargs)


PATCH = Patch(
    id="unread-weights",
    fixes="with RAM-efficient loading and a dtype other than the file's, only one rank of a machine holds the model",
    symptom="from_pretrained runs the host out of memory although cpu_ram_efficient_loading is on",
    after=("early-optimizer", "outside-parameters", "parameter-groups"),
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"transformers": Range("5.23.0"), "accelerate": Range()},
    targets=(
        Wrap(LIBRARY, "PreTrainedModel.from_pretrained", from_pretrained),
        Wrap(LIBRARY, "PreTrainedModel._load_pretrained_model", load),
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare),
    ),
)
