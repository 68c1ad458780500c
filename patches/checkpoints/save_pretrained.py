"""Saving a model for `from_pretrained`."""

import contextlib
from pathlib import Path
from typing import Any

from fsdp_compat.engine import versions
from fsdp_compat.engine.library_types import Module, Trainer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.checkpoints.trainers import is_overridden, must_gather_loaded, trains_with_fsdp
from fsdp_compat.fsdp.owners import states_around, units_around
from fsdp_compat.fsdp.states import is_in_use
from fsdp_compat.fsdp.units import bare, is_fsdp1, is_sharded
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks


def save_pretrained(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    if not is_sharded(model):
        return original(model, *args, **kwargs)
    from fsdp_compat.features.checkpoints import pretrained
    from fsdp_compat.features.checkpoints.adapters import weights_to_save
    from fsdp_compat.fsdp.weights.index import Layout

    layout, options = Layout(model), pretrained.keyword_arguments(original, model, args, kwargs)
    if layout.is_extended or options.get("distributed_checkpoint"):
        return original(model, *args, **kwargs)
    note(OF_TRANSFORMERS.id, "save_pretrained gathers the model and writes it as one process would")
    saves_adapter = getattr(model, "_hf_peft_config_loaded", False) and options.get("state_dict") is None
    weights = weights_to_save(layout, "auto") if saves_adapter else layout.weights
    return pretrained.save_pretrained(original, layout, options, weights)


OF_TRANSFORMERS = Patch(
    id="save-pretrained",
    fixes="save_pretrained on every rank writes whole weights, and on one rank says what to call",
    symptom="from_pretrained finds flat or empty tensors, or saving crashes with 'invalid python storage'",
    signatures=(r"Size\(\[\d+\]\) from checkpoint, the shape in current model is torch\.Size\(\[\d+, ",),
    cause="""
        `PreTrainedModel.save_pretrained` never gathers: it writes one rank's shards as weights, or crashes on
        DTensors. Here it gathers, and runs on an unsharded copy of the model. A call from only some ranks ends in an
        error. Delete this patch when `save_pretrained` gathers any FSDP model.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range()},
    upstream="https://github.com/huggingface/accelerate/issues/3487",
    targets=(
        Wrap(
            "transformers.modeling_utils",
            "PreTrainedModel.save_pretrained",
            save_pretrained,
            arguments=("save_directory",),
        ),
    ),
    collective="one gather for each tensor, and an exchange of errors, when no whole state dict is passed",
)


def save_adapter(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    if not is_sharded(model):
        return original(model, *args, **kwargs)
    from fsdp_compat.features.checkpoints import pretrained
    from fsdp_compat.features.checkpoints.adapters import weights_to_save
    from fsdp_compat.fsdp.weights.index import Layout

    layout, options = Layout(model), pretrained.keyword_arguments(original, model, args, kwargs)
    if layout.is_extended:
        return original(model, *args, **kwargs)
    note(OF_PEFT.id, "save_pretrained gathers the adapter and writes it as one process would")
    converts = options.get("path_initial_model_for_weight_conversion") or options.get("convert_pissa_to_lora")
    weights = layout.weights if converts else weights_to_save(layout, options.get("save_embedding_layers", "auto"))
    return pretrained.save_pretrained(original, layout, options, weights)


def adapter_state(original: Original, model: Module, state_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Inside FSDP1's wrapper, `state_dict` gives the root's slices, and under names that mislead peft."""
    if state_dict is not None or is_fsdp1(model) or not any(map(is_fsdp1, units_around(model))):
        return original(model, state_dict, *args, **kwargs)
    from fsdp_compat.features.checkpoints.adapters import weights_to_save
    from fsdp_compat.features.checkpoints.gather import unsharded_model
    from fsdp_compat.features.checkpoints.pretrained import keyword_arguments
    from fsdp_compat.fsdp.weights.index import Layout, is_split

    if any(map(is_in_use, states_around(model))) or not (layout := Layout(model)).needs_gather:
        return original(model, state_dict, *args, **kwargs)
    options = keyword_arguments(original, model, (None, *args), kwargs)
    weights = weights_to_save(layout, options.get("save_embedding_layers", "auto"))
    if any(map(is_split, weights)):
        wait_for_all_ranks("get_peft_model_state_dict", "Call it on every rank.", layout.group, often_alone=True)
    with unsharded_model(layout, "get_peft_model_state_dict", True, weights) as unsharded:
        return original(unsharded, None, *args, **kwargs)


OF_PEFT = Patch(
    id="peft-save-pretrained",
    fixes="a peft model's save_pretrained writes the whole adapter",
    symptom="adapter_model.safetensors holds flat or empty tensors, or saving hangs or crashes on a DTensor",
    signatures=(r"LoRA tensor\(s\) have invalid shape",),
    cause="""
        `PeftModel.save_pretrained` writes one rank's shards of the adapter, or crashes on DTensors. Given a gathered
        state dict it still reads the live model: `modules_to_save` starts a gather on the calling rank alone, and
        wrapper names hide modules from it. Here it runs on an unsharded copy, and frozen base weights are not
        gathered. Delete this patch when peft saves any FSDP model whole.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"peft": Range()},
    upstream="https://github.com/huggingface/peft/pull/3251",
    targets=(
        Wrap("peft.peft_model", "PeftModel.save_pretrained", save_adapter, arguments=("save_directory",)),
        Wrap("peft.utils.save_and_load", "get_peft_model_state_dict", adapter_state),
    ),
    collective="one gather for each adapter tensor, and an exchange of errors, when no whole state dict is passed",
)


def save_model(original: Original, trainer: Trainer, output_dir: Any = None, _internal_call: bool = False) -> Any:
    is_loaded = must_gather_loaded(trainer, is_checkpoint=_internal_call and output_dir is not None)
    if not is_loaded and not trains_with_fsdp(trainer):
        return original(trainer, output_dir, _internal_call)
    is_full = is_loaded or "FULL" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
    # A sharded checkpoint is meant to need no gather. The internal call without a folder is push_to_hub's.
    if _internal_call and output_dir is not None and not is_full:
        return original(trainer, output_dir, _internal_call)
    from fsdp_compat.features.checkpoints.gather import hooked_on_any_rank
    from fsdp_compat.features.checkpoints.room import retrying
    from fsdp_compat.fsdp.user_hooks import home_of
    from fsdp_compat.fsdp.weights.index import Layout

    layout = Layout(trainer.model)
    if not layout.has_whole_shapes or layout.group is not None:
        return original(trainer, output_dir, _internal_call)
    folder = trainer.args.output_dir if output_dir is None else output_dir
    if layout.needs_gather:  # otherwise one rank may call it alone
        wait_for_all_ranks("trainer.save_model", "Call it on every rank; only rank 0 writes.")
    has_own_gather = not is_loaded and home_of(trainer.accelerator.get_state_dict) != "accelerate.accelerator"
    if is_full and hooked_on_any_rank(layout, has_own_gather):
        return original(trainer, output_dir, _internal_call)
    note(OF_TRAINER.id, "save_model gathers the model and writes it as one process would")
    retrying(lambda: save_unsharded(trainer, layout, folder), folder)
    if trainer.args.push_to_hub and not _internal_call:
        revision = {"revision": trainer.args.hub_revision} if hasattr(trainer.args, "hub_revision") else {}
        trainer.push_to_hub(commit_message="Model save", **revision)
    return None


def save_unsharded(trainer: Trainer, layout: Any, folder: Any) -> None:
    from fsdp_compat.features.checkpoints.adapters import is_peft, weights_peft_may_save
    from fsdp_compat.features.checkpoints.gather import unsharded_model
    from fsdp_compat.features.checkpoints.pretrained import state_to_save
    from fsdp_compat.fsdp.weights.unsharded_copy import UnshardedCopy

    writes, has_override = trainer.args.should_save, is_overridden(trainer, "_save")
    # Trainer saves only a peft model's adapter. A subclass may want more.
    weights = weights_peft_may_save(layout) if is_peft(bare(layout.model)) and not has_override else layout.weights
    with unsharded_model(layout, f"saving the model to {folder}", writes, weights, folder) as model:
        if writes:
            state = state_to_save(layout, model)
            if has_override:  # stock gives it a tensor for each name, and safetensors takes no ties
                state |= {name: state[name].clone() for weight in weights for name in weight.names[1:] if name in state}
            call_save(trainer, model, state, folder)
        elif has_override and versions.matches(transformers=Range("5.18.0")):
            # These releases call `_save` on every rank, and an override may count on that.
            call_save(trainer, UnshardedCopy(layout).model, {}, folder)


def call_save(trainer: Trainer, unsharded: Any, state: dict[str, Any], folder: Any) -> None:
    from fsdp_compat.features.checkpoints.pretrained import has_own_saver
    from fsdp_compat.features.checkpoints.staging import staged_alone

    of_others = trainer.accelerator.get_state_dict

    def get_state_dict(model: Module, *args: Any, **kwargs: Any) -> Any:
        return state if model is unsharded else of_others(model, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(overriding(trainer, {"model": unsharded}))
        stack.enter_context(overriding(trainer.accelerator, {"get_state_dict": get_state_dict}))
        helpers = (getattr(trainer, "processing_class", None), vars(trainer).get("tokenizer"))
        if not is_overridden(trainer, "_save") and not has_own_saver(unsharded, *helpers):
            folder = str(stack.enter_context(staged_alone(Path(folder))))
        trainer._save(folder, state_dict=state)


OF_TRAINER = Patch(
    id="trainer-save-model",
    fixes="trainer.save_model writes a folder that from_pretrained loads, whatever the checkpoint format",
    symptom="trainer.save_model() writes nothing, hangs with modules_to_save, or saves weights that do not load",
    signatures=(r"were not used when initializing.*_orig_mod\.",),
    cause="""
        `Trainer.save_model` has a branch for FULL_STATE_DICT only, and with any other format returns having done
        nothing. Where it does save, it hands rank 0 a model that is still wrapped: torch.compile's prefix stays in
        the keys, FSDP2's class name reaches the config, and peft starts a gather that the other ranks never join.
        Here every rank gathers, and the Trainer saves an unsharded copy. Delete this patch when `save_model` writes
        what one process would.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range()},
    targets=(Wrap("transformers.trainer", "Trainer.save_model", save_model),),
    upstream="https://github.com/huggingface/transformers/issues/30491",
    collective="one gather for each tensor, and an exchange of errors, in save_model",
)


def save_checkpoints_adapter(
    original: Original, trainer: Trainer, output_dir: Any = None, _internal_call: bool = False
) -> Any:
    result = original(trainer, output_dir, _internal_call)
    if not _internal_call or output_dir is None or not trains_with_fsdp(trainer):
        return result
    from fsdp_compat.features.checkpoints.adapters import is_peft, stores_embeddings, weights_peft_may_save
    from fsdp_compat.features.checkpoints.gather import hooked_on_any_rank, unsharded_model
    from fsdp_compat.features.checkpoints.pretrained import has_own_saver, state_to_save
    from fsdp_compat.features.checkpoints.reading import as_rank_0_sees
    from fsdp_compat.fsdp.weights.index import Layout

    is_sharded_format = "SHARDED" in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
    if not is_sharded_format or not is_peft(bare(trainer.model)) or has_own_saver(bare(trainer.model)):
        return result
    layout = Layout(trainer.model)
    if layout.is_extended or layout.group is not None or hooked_on_any_rank(layout):
        return result
    note(ADAPTER_IN_CHECKPOINT.id, "a sharded checkpoint also gets the adapter in peft's format")
    embeddings = as_rank_0_sees(lambda: stores_embeddings(layout))  # they may be a hundred times the adapter's size
    writes, weights = trainer.args.should_save, weights_peft_may_save(layout, embeddings)
    with unsharded_model(layout, f"saving the adapter to {output_dir}", writes, weights, output_dir) as model:
        if writes:
            is_safe = getattr(trainer.args, "save_safetensors", True)
            model.save_pretrained(
                output_dir,
                state_dict=state_to_save(layout, model),
                safe_serialization=is_safe,
                save_embedding_layers="auto" if embeddings else False,
            )
    return result


ADAPTER_IN_CHECKPOINT = Patch(
    id="adapter-in-checkpoint",
    fixes="Trainer's sharded checkpoint of a peft model also holds an adapter that peft loads",
    symptom="Can't find 'adapter_config.json' in a checkpoint that was saved with SHARDED_STATE_DICT",
    cause="""
        On one process, and with FULL_STATE_DICT, each of Trainer's checkpoints holds the adapter in peft's format, and
        frameworks resume and evaluate from that. With SHARDED_STATE_DICT it holds only the shards. Here the adapter is
        gathered and written too, unless the user's own code would take part. Delete this patch when Trainer writes it.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"transformers": Range(), "peft": Range()},
    targets=(Wrap("transformers.trainer", "Trainer.save_model", save_checkpoints_adapter),),
    collective="one gather for each adapter tensor, and an exchange of errors, in each sharded checkpoint",
)
