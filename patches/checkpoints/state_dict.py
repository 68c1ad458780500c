"""State dicts: accelerate's `get_state_dict` and `save_model`, and FSDP1's own."""

import contextvars
import inspect
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.units import is_fsdp1, is_sharded, plain_name, uncompiled


def from_wrapped_model(original: Original, accelerator: Accelerator, model: Module, unwrap: bool = True) -> Any:
    if unwrap and accelerator.distributed_type == "FSDP" and is_fsdp1(uncompiled(model)):
        note(KEEPS_WRAPPER.id, "the state dict is taken from the wrapped model")
        return original(accelerator, uncompiled(model), unwrap=False)
    return original(accelerator, model, unwrap)


KEEPS_WRAPPER = Patch(
    id="accelerate-state-dict",
    fixes="accelerator.get_state_dict returns every tensor, whole",
    symptom="KeyError: None in get_state_dict, or a saved model whose embedding and head are flat or missing",
    after=("whole-state-dict",),
    cause="""
        accelerate 0.34 strips the FSDP1 wrapper off the model before it asks for the state dict. The root's own
        tensors are then never gathered. Delete this patch when accelerate 0.34 is no longer supported.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range("0.34.0", "1.0.0")},
    upstream="https://github.com/huggingface/accelerate/pull/3096",
    targets=(Wrap("accelerate.accelerator", "Accelerator.get_state_dict", from_wrapped_model),),
)


READS = ("save_directory", "max_shard_size")
_saving_to: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("saving_to", default=())  # their values


def get_state_dict(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    if accelerator.distributed_type != "FSDP" or not is_sharded(model):
        return original(accelerator, model, *args, **kwargs)
    from fsdp_compat.features.checkpoints.gather import hooked_on_any_rank, unsharded_model
    from fsdp_compat.fsdp.weights.index import Layout
    from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

    layout = Layout(model)
    if layout.is_extended:
        return original(accelerator, model, *args, **kwargs)
    if layout.needs_gather:
        wait_for_all_ranks(
            "accelerator.get_state_dict", "Call it on every rank; rank 0 gets the weights.", layout.group
        )
    if hooked_on_any_rank(layout):
        return original(accelerator, model, *args, **kwargs)
    note(WHOLE_STATE_DICT.id, "the state dict is gathered one tensor at a time, with its ties")
    is_saving, each_node = bool(_saving_to.get()), accelerator.project_configuration.save_on_each_node
    root = uncompiled(model)
    gets_it_on_stock = not layout.needs_gather or (is_fsdp1(root) and root.rank == 0)  # of each replica
    keep = layout.is_leader or (each_node and accelerator.is_local_main_process) or (gets_it_on_stock and not is_saving)
    if layout.needs_gather and any(len(weight.names) > 1 for weight in layout.weights):
        announce(
            WHOLE_STATE_DICT.id,
            "accelerator.get_state_dict gives tied weights as one tensor, as on one process. Clone them before you "
            "edit them in place or pass them to safetensors yourself",
        )
    with unsharded_model(layout, "accelerator.get_state_dict", keep, layout.weights, *_saving_to.get()) as unsharded:
        state = unsharded.state_dict() if keep else {}
    if layout.fsdp1_units and not is_saving:
        restore_compiled_names(model, state)
    return state


def restore_compiled_names(model: Module, state: dict[str, Any]) -> None:
    """FSDP1 leaves torch.compile's prefix in the keys, and the compiled model loads no others."""
    paths = {plain_name(path): path for path, _ in model.named_modules(remove_duplicate=False)}  # the innermost wins
    for key in list(state):
        path, _, leaf = key.rpartition(".")
        state[plain_name(f"{paths.get(path, path)}.{leaf}".lstrip("."), keep_compiled=True)] = state.pop(key)


def save_model(original: Original, accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
    """A model of many files waits on that disk, and not in memory."""
    call = inspect.signature(original).bind(accelerator, *args, **kwargs)
    call.apply_defaults()
    token = _saving_to.set(tuple(call.arguments[name] for name in READS))
    try:
        return original(accelerator, *args, **kwargs)
    finally:
        _saving_to.reset(token)


WHOLE_STATE_DICT = Patch(
    id="whole-state-dict",
    fixes="accelerator.get_state_dict and save_model give whole weights with their ties",
    symptom="The saved model holds its tied embedding twice, or has keys that start with _orig_mod.",
    cause="""
        Gathering copies each name of a tied tensor separately, so savers store it twice or cannot tell that it is
        tied. FSDP1 also misses the root's tensors on an unwrapped model, and refuses an unsharded strategy. In
        `save_model` it leaves torch.compile's prefix in the file, and builds the whole model once for each replica.
        Delete this patch when `get_state_dict` returns one process's state dict.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    upstream="https://github.com/huggingface/transformers/issues/48972",
    targets=(
        Wrap("accelerate.accelerator", "Accelerator.get_state_dict", get_state_dict),
        Wrap("accelerate.accelerator", "Accelerator.save_model", save_model, arguments=READS),
    ),
    collective="one gather for each tensor in place of FSDP's own, and an exchange of errors, in get_state_dict",
)


def after_units_state_dict(
    original: Original, module: Module, fsdp_state: Any, state_dict: Any, prefix: str, param_hook: Any
) -> Any:
    from fsdp_compat.fsdp.weights import state_dicts

    left_out = state_dicts.keys_left_out(module, fsdp_state, state_dict, prefix)
    if not left_out or not state_dicts.is_safe_to_accept(state_dict, fsdp_state):
        return original(module, fsdp_state, state_dict, prefix, param_hook)
    note(OWN_STATE_DICT.id, "FSDP1 accepts a state dict that leaves out frozen weights or renames some")
    state_dicts.copy_views(state_dict, fsdp_state)  # FSDP1 copies only what has kept its name
    with state_dicts.standing_in(state_dict, left_out, param_hook) as hook:
        return original(module, fsdp_state, state_dict, prefix, hook)


OWN_STATE_DICT = Patch(
    id="own-state-dict",
    fixes="under FSDP1, a module's own state_dict may leave out frozen weights, or rename weights",
    symptom="AssertionError: FSDP assumes model.weight is in the state_dict but the state_dict only has ...",
    cause="""
        FSDP1's hook demands the key of every weight of its unit, so a module that saves only what it trains cannot be
        saved. Here the hook passes over the keys that are not there, and weights under other keys are copied before
        the unit is freed. The error stays if a trained weight is missing, since the wrappers' names may have misled
        the module's filter. Delete this patch when FSDP1 is no longer supported.
    """,
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range()},
    upstream="https://github.com/Lightning-AI/pytorch-lightning/issues/21124",
    targets=(
        Wrap(
            "torch.distributed.fsdp._state_dict_utils", "_common_unshard_post_state_dict_hook", after_units_state_dict
        ),
    ),
)
