"""What `from_pretrained` reads on the other ranks with RAM-efficient loading."""

import contextvars
import dataclasses
import sys
from typing import Any

from fsdp_compat.engine import versions
from fsdp_compat.engine.library_types import Accelerator, Module
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events, tensor_table
from fsdp_compat.fsdp.owners import own_modules

LIBRARY = "transformers.modeling_utils"
UNREAD, BLANK = "fsdp_compat.features.loading.unread_weights", "fsdp_compat.features.loading.blank_weights"
OWED = "_fsdp_compat_owed_dtypes"
ZEROES_WEIGHTS = Range(fixed="5.23.0")


def load(
    original: Original,
    model: Module,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    library = sys.modules[LIBRARY]
    is_mapped = library.is_fsdp_enabled() and state_dict is None and stays_mapped(load_config)
    stored = stored_dtype(checkpoint_files) if is_mapped else None
    if stored not in (None, model.dtype):
        note(UNREAD_WEIGHTS.id, "with RAM-efficient loading, only each machine's first rank converts the weights")
    if stored in (None, model.dtype) or library.is_local_dist_rank_0():
        return original(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    from fsdp_compat.features.loading.unread_weights import MappedFiles

    blanks = model.named_parameters(remove_duplicate=False)
    wanted = {name: blank.dtype for name, blank in blanks if blank.is_meta and blank.is_floating_point()}
    for blank in map(model.get_parameter, wanted):  # transformers converts to the dtype of what it replaces
        blank.data = blank.data.to(stored)
    files = MappedFiles(checkpoint_files)
    info, *rest = original(
        model, None, checkpoint_files, dataclasses.replace(load_config, dtype=stored), *args, **kwargs
    )
    vars(info)[OWED] = wanted, files
    return info, *rest


def finalize(original: Original, model: Module, load_config: Any, loading_info: Any, *args: Any, **kwargs: Any) -> Any:
    """It makes a state dict, which would count as a use of every weight."""
    wanted, files = vars(loading_info).pop(OWED, ({}, None))
    result = original(model, load_config, loading_info, *args, **kwargs)
    for name, dtype in wanted.items():
        parameter = model.get_parameter(name)
        if parameter.dtype != dtype and parameter.is_meta:  # not in the files
            parameter.data = parameter.data.to(dtype)
        elif parameter.dtype != dtype and versions.matches(transformers=ZEROES_WEIGHTS):
            parameter.data = sys.modules[UNREAD].untouched_zeros(parameter.shape, dtype)
        elif parameter.dtype != dtype:
            sys.modules[UNREAD].convert_on_use(parameter, dtype, files)
    return result


def make_blanks(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    library = sys.modules[LIBRARY]
    if not library.is_fsdp_enabled() or library.is_local_dist_rank_0():
        return original(model, *args, **kwargs)
    from fsdp_compat.features.loading.unread_weights import FreeZeros

    with FreeZeros():
        return original(model, *args, **kwargs)


def stays_mapped(load_config: Any) -> bool:
    """Would loading change nothing but the dtype?"""
    from transformers.core_model_loading import WeightConverter

    options = ("is_quantized", "device_map", "device_mesh", "dtype_plan", "disable_mmap")
    converts = any(isinstance(step, WeightConverter) for step in load_config.weight_mapping or ())
    return not converts and not any(getattr(load_config, option, None) for option in options)


def stored_dtype(files: Any) -> Any:
    """Return the one that all the files' floats have, if there is one."""
    import torch
    from safetensors import safe_open

    stored = set()
    for path in files or ():
        if not path.endswith(".safetensors"):
            return None
        with safe_open(path, "pt") as file:
            stored |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    floats = [name for name in stored if name.startswith(("F", "BF"))]
    dtypes = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    return dtypes.get(floats[0]) if len(floats) == 1 else None


def make_parameter(original: Original, cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    """It refuses a subclass of its own."""
    if UNREAD in sys.modules and type(data) is sys.modules[UNREAD].Unread:
        data = data.detach()
    return original(cls, data, *args, **kwargs)


def prepare(original: Original, accelerator: Accelerator, *objects: Any, **kwargs: Any) -> Any:
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if UNREAD in sys.modules and plugin and plugin.cpu_ram_efficient_loading and not plugin.ignored_modules:
        with sys.modules[UNREAD].left_unread([each for each in objects if hasattr(each, "named_modules")]):
            return original(accelerator, *objects, **kwargs)
    return original(accelerator, *objects, **kwargs)


UNREAD_WEIGHTS = Patch(
    id="unread-weights",
    fixes="with RAM-efficient loading, only one rank of a machine holds the model",
    symptom="from_pretrained runs the host out of memory although cpu_ram_efficient_loading is on",
    after=("early-optimizer", "outside-parameters", "parameter-groups"),
    cause="""
        Since transformers 5.1 every rank reads the weights in spite of RAM-efficient loading. That is free while they
        stay mapped, and a whole copy on each rank once the dtype is converted. Here the other ranks map them in the
        file's dtype, and convert a weight only if it is used before FSDP sends rank 0's. Before 5.23 they also
        replace each weight with zeros, another whole copy; those zeros now take no memory. Delete this patch when
        transformers skips the conversion.
    """,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"transformers": Range("5.1.0"), "accelerate": Range()},
    upstream="https://github.com/huggingface/transformers/issues/43749",
    targets=(
        Wrap(LIBRARY, "PreTrainedModel._load_pretrained_model", load),
        Wrap(LIBRARY, "PreTrainedModel._finalize_model_loading", finalize),
        Wrap(
            LIBRARY,
            "PreTrainedModel._move_missing_keys_from_meta_to_device",
            make_blanks,
            when={"transformers": ZEROES_WEIGHTS},
        ),
        Wrap("torch.nn.parameter", "Parameter.__new__", make_parameter),
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare),
        tensor_table.SWAPS,
    ),
)


_paths: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("paths", default=None)


def from_pretrained(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    library = sys.modules[LIBRARY]
    if not library.is_fsdp_enabled():
        return original(cls, *args, **kwargs)
    paths: list[str] = []
    token = _paths.set(paths)
    try:
        result = original(cls, *args, **kwargs)
    finally:
        _paths.reset(token)
    model = result[0] if isinstance(result, tuple) else result
    if paths and not getattr(model, "is_quantized", False):
        note(
            SECOND_MODEL.id,
            "with RAM-efficient loading, the other ranks map the weights, in case they are used unsharded",
        )
        if not library.is_local_dist_rank_0():
            from fsdp_compat.features.loading.blank_weights import fill

            fill(model, list(dict.fromkeys(paths)))
    return result


def read_file(original: Original, checkpoint_file: Any, *args: Any, **kwargs: Any) -> Any:
    if (paths := _paths.get()) is not None:
        paths.append(str(checkpoint_file))
    return original(checkpoint_file, *args, **kwargs)


def find_files(original: Original, *args: Any, **kwargs: Any) -> Any:
    found = original(*args, **kwargs)
    if (paths := _paths.get()) is not None:
        paths.extend(map(str, found[0] or ()))
    return found


def initialize_missing(original: Original, model: Module, is_quantized: bool) -> Any:
    """These releases draw random values for every blank weight, which takes memory and would pass for a user's edit."""
    library = sys.modules[LIBRARY]
    if library.is_fsdp_enabled() and not library.is_local_dist_rank_0() and not is_quantized:
        for parameter in model.parameters():
            parameter._is_hf_initialized = True
    return original(model, is_quantized)


def unit_made(unit: Any) -> None:
    if BLANK in sys.modules:
        sys.modules[BLANK].leave_blank(own_modules(unit))


SECOND_MODEL = Patch(
    id="unsharded-second-model",
    fixes="with RAM-efficient loading, a model that is run without being sharded has its weights on every rank",
    symptom="A teacher's outputs, or DPO's precomputed reference log-probabilities, are NaN or noise beyond rank 0",
    cause="""
        With RAM-efficient loading, `from_pretrained` reads weights on each machine's first rank only, for FSDP to
        send on. A teacher or reference model that is run without being sharded has none on the other ranks. Here
        those ranks map the same files, which takes no memory. A weight of another dtype is converted at the model's
        first call, if it is still blank. Delete this patch when those transformers releases are no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(fixed="5.23.0")},
    targets=(
        Wrap(LIBRARY, "PreTrainedModel.from_pretrained", from_pretrained),
        Wrap(LIBRARY, "load_state_dict", read_file, when={"transformers": Range(fixed="4.51.0")}, only_here=True),
        Wrap(LIBRARY, "_get_resolved_checkpoint_files", find_files, optional=True),
        Wrap(
            LIBRARY,
            "PreTrainedModel._initialize_missing_keys",
            initialize_missing,
            when={"transformers": Range("5.0.0", "5.4.0")},
        ),
        *events.unit_made(unit_made),
    ),
)
