"""Before transformers 4.46, `generate` does not know FSDP: a rank that finishes leaves the others waiting for it.

`synced_gpus` defaults to false, and Seq2SeqTrainer passes false itself. Setting it is not enough, since a finished rank
repeats its last step with the same mask while its cache grows; here it repeats that step on a copy of the cache.
Delete this patch when transformers 4.45 is no longer supported.
"""

import copy
import importlib.machinery
import importlib.util
from typing import Any

from fsdp_compat.engine.library_types import Module, Trainer
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Supply, Wrap
from fsdp_compat.fsdp import units
from fsdp_compat.fsdp.param_groups import holds_whole_weights

SYNCED_GPUS = 5  # its place among generate's positional arguments


def is_fsdp_managed_module(module: Module) -> bool:
    """Is this module an FSDP1 or FSDP2 unit, or inside one?"""
    return units.is_managed(module)


def steps_communicate(model: Module) -> bool:
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    # With no sharded unit on a step's path, one rank may generate alone, and syncing would hang it.
    return any(units.is_fsdp2(unit) or not holds_whole_weights(unit) for unit in units.units(model))


def generate(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    positional = len(args) > SYNCED_GPUS
    if (args[SYNCED_GPUS] if positional else kwargs.get("synced_gpus")) is None and steps_communicate(model):
        note(PATCH.id, "generate keeps the ranks in step")
        if positional:
            args = (*args[:SYNCED_GPUS], True, *args[SYNCED_GPUS + 1 :])
        else:
            kwargs["synced_gpus"] = True
    return original(model, *args, **kwargs)


def prediction_step(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    own = {key: kwargs.pop(key) for key in ("model", "inputs", "prediction_loss_only", "ignore_keys") if key in kwargs}
    settings = kwargs or getattr(trainer, "_gen_kwargs", {})
    if settings.get("synced_gpus") is None and trainer.args.predict_with_generate and steps_communicate(trainer.model):
        kwargs = {**settings, "synced_gpus": True}
    return original(trainer, *args, **own, **kwargs)


def has_unfinished(original: Original, model: Module, this_peer_finished: Any, *args: Any, **kwargs: Any) -> Any:
    goes_on = original(model, this_peer_finished, *args, **kwargs)
    if goes_on and this_peer_finished and is_fsdp_managed_module(model):

        def spare_cache(module: Module, args: Any, kwargs: Any) -> Any:
            hook.remove()
            return args, copy_caches(kwargs)

        hook = model.register_forward_pre_hook(spare_cache, with_kwargs=True)
    return goes_on


def copy_caches(value: Any) -> Any:
    """Copies the containers and shares the tensors, which is enough: a cache grows by replacing its tensors."""
    from transformers.cache_utils import Cache

    if isinstance(value, Cache):
        value = copy.copy(value)
        vars(value).update(copy_caches(vars(value)))
    elif isinstance(value, dict) and not hasattr(value, "to_tuple"):
        value = type(value)({key: copy_caches(item) for key, item in value.items()})
    elif isinstance(value, list):
        value = [copy_caches(item) for item in value]
    return value


integration = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("transformers.integrations.fsdp", None))
vars(integration)["is_fsdp_managed_module"] = is_fsdp_managed_module

PATCH = Patch(
    id="generate-synced-gpus",
    fixes="generate keeps the ranks in step when they stop at different lengths",
    symptom="generate hangs; with synced_gpus=True: The size of tensor a (17) must match the size of tensor b (16)",
    signatures=(r"cannot import name 'is_fsdp_managed_module'|No module named 'transformers\.integrations\.fsdp'",),
    kind=Kind.REPAIR,
    harm=Harm.HANG,
    affects={"transformers": Range(fixed="4.46.0")},
    targets=(
        Wrap("transformers.generation.utils", "GenerationMixin.generate", generate),
        Wrap("transformers.generation.utils", "GenerationMixin._has_unfinished_sequences", has_unfinished),
        Wrap("transformers.trainer_seq2seq", "Seq2SeqTrainer.prediction_step", prediction_step),
        Supply("transformers.generation.utils", "is_fsdp_managed_module", is_fsdp_managed_module),
        Supply("transformers.integrations", "is_fsdp_managed_module", is_fsdp_managed_module),
        Supply("transformers.integrations", "fsdp", integration),
    ),
    collective="one all-reduce of a flag for each generated token, as in transformers 4.46",
    upstream="https://github.com/huggingface/transformers/pull/33483",
)
