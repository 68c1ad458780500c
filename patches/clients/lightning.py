"""Lightning's ModelParallelStrategy saves a compiled model without `_orig_mod.` in its keys, and looks for it to load.

A strict load raises, and any other loads nothing. Here each key gets the name that its reader expects. Delete this
patch when Lightning resumes a compiled model.
"""

import copy
from typing import Any

from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.units import compiled_module, is_sharded, plain_name

HOMES = ("lightning.fabric.strategies.model_parallel", "lightning_fabric.strategies.model_parallel")


def is_compiled_and_sharded(value: Any) -> bool:
    return is_sharded(value) and any(compiled_module(module) is not None for module in value.modules())


def with_models_keys(state: dict[str, Any], model: Module, keep_wrappers: bool) -> dict[str, Any]:
    """Lightning's own loader wants the path through every wrapper, and `load_state_dict` only that of torch.compile."""
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    renamed = copy.copy(state)
    for path, _ in tensors:
        saved, wanted = plain_name(path), path if keep_wrappers else plain_name(path, keep_compiled=True)
        if wanted not in state and saved in state:
            note(PATCH.id, "a compiled model is loaded from keys without torch.compile's prefix")
            renamed[wanted] = renamed.pop(saved)
    return renamed


def load_single_file(original: Original, state_dict: Any, module: Module, *args: Any, **kwargs: Any) -> None:
    if is_compiled_and_sharded(module):
        state_dict = with_models_keys(state_dict, module, keep_wrappers=True)
    return original(state_dict, module, *args, **kwargs)


def load_checkpoint(original: Original, path: Any, state: dict[str, Any]) -> Any:
    """A distributed checkpoint goes through `load_state_dict`. A hook comes after the script's own renaming."""
    model = next(filter(is_compiled_and_sharded, state.values()), None)
    if model is None or not path.is_dir():
        return original(path, state)
    from fsdp_compat.fsdp.user_hooks import before_loading

    def rename(state_dict: dict[str, Any], *_: Any) -> None:
        renamed = with_models_keys(state_dict, model, keep_wrappers=False)
        state_dict.clear()
        state_dict.update(renamed)

    with before_loading(model, rename):
        return original(path, state)


def rekey_optimizer(original: Original, optimizer_state_dict: Any, module: Module) -> Any:
    """torch's `set_optimizer_state_dict`, which gets the result, knows only plain names."""
    rekeyed = original(optimizer_state_dict, module)
    if not is_compiled_and_sharded(module):
        return rekeyed
    state = {plain_name(name): value for name, value in rekeyed["state"].items()}
    groups = [group | {"params": list(map(plain_name, group["params"]))} for group in rekeyed["param_groups"]]
    return rekeyed | {"state": state, "param_groups": groups}


WRAPPERS: dict[str, Original] = {
    "_load_checkpoint": load_checkpoint,
    "_load_raw_module_state": load_single_file,
    "_rekey_optimizer_state_if_needed": rekey_optimizer,
}
PATCH = Patch(
    id="lightning-compiled-resume",
    fixes="Lightning's ModelParallelStrategy resumes a compiled FSDP2 model",
    symptom="KeyError: The model contains a key with _orig_mod that does not exist in the loaded checkpoint",
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"pytorch-lightning": Range("2.4")},  # the package `lightning` depends on it
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/21357",
    targets=tuple(Wrap(home, name, wrapper, optional=True) for home in HOMES for name, wrapper in WRAPPERS.items()),
)
