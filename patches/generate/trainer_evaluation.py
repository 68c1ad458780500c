"""Trainer's evaluation: outside `train`, and where ranks share a batch."""

import functools
import weakref
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module, Trainer
from fsdp_compat.engine.messages import announce, note, warn_once
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.checkpoints.trainers import trains_with_fsdp
from fsdp_compat.features.generate.shared_batches import each_row_once, has_own_gather
from fsdp_compat.features.training.token_counts import keeps_rows_whole, tensor_ranks
from fsdp_compat.features.wrapping.trainer_sharding import has_yet_to_shard, shard, uses_fsdp
from fsdp_compat.fsdp.distributed_config import is_loaded_sharded
from fsdp_compat.fsdp.states import is_root, state_of
from fsdp_compat.fsdp.units import compiled_module, inner, is_sharded, units

_keep_wrapped: "weakref.WeakSet[Any]" = weakref.WeakSet()


def wrap_model(original: Original, trainer: Trainer, model: Module, training: bool = True) -> Any:
    """Every evaluation loop begins with this call, also one that another library has put in the place of Trainer's."""
    wrapped = original(trainer, model, training)
    if training or model is not trainer.model or not has_yet_to_shard(trainer):
        return wrapped
    accelerator = trainer.accelerator
    if accelerator._models and all(weight.device.type == accelerator.device.type for weight in model.parameters()):
        return wrapped  # beside a model that is prepared already, stock evaluates this one whole
    note(EVALUATE_FIRST.id, "the model is sharded for evaluation as it would be for training")
    shard(trainer)
    return trainer.model


def inner_training_loop(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    model, accelerator = trainer.model, trainer.accelerator
    listed = _as_listed(model, accelerator) if uses_fsdp(trainer) else None
    if listed is None:
        return original(trainer, *args, **kwargs)
    trainer.model_wrapped = model
    _keep_wrapped.add(model)
    prepare = functools.partial(_prepare_once, accelerator.prepare, accelerator, model, listed)
    try:
        with overriding(accelerator, {"prepare": prepare}):
            return original(trainer, *args, **kwargs)
    finally:
        _keep_wrapped.discard(model)


def _as_listed(model: Module, accelerator: Accelerator) -> Any:
    """accelerate lists a model before it compiles it, and `unwrap_model` takes FSDP1's root out of a compiled one."""
    compiled = compiled_module(model)
    return next((one for one in accelerator._models if one is model or compiled in (one, inner(one))), None)


def _prepare_once(
    prepare: Original, accelerator: Accelerator, model: Module, listed: Any, *objects: Any, **options: Any
) -> Any:
    if not any(found is model for found in objects):
        return prepare(*objects, **options)
    _keep_wrapped.discard(model)
    if listed not in accelerator._models:  # `train` has emptied the list
        accelerator._models.append(listed)
    ready = [found if found is model else accelerator._prepare_one(found, first_pass=True) for found in objects]
    ready = [found if found is model else accelerator._prepare_one(found) for found in ready]
    return tuple(ready) if len(ready) > 1 else model


def unwrap_model(original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
    # Trainer strips wrappers that a failed attempt may have left. Off a sharded model, that leaves bare shards.
    return model if kwargs.get("recursive") and model in _keep_wrapped else original(model, *args, **kwargs)


EVALUATE_FIRST = Patch(
    id="evaluate-first",
    fixes="trainer.evaluate() and predict() work before train()",
    symptom='train() after evaluate() fails with "\'weight\' must be 2-D", or evaluate() with "When using FSDP2, a '
    'model and optimizer must be passed together"',
    after=("parameter-groups",),
    cause="""
        Trainer shards the model in one way to evaluate and in another to train, and `train` assumes that it comes
        first. Evaluation leaves `model_wrapped` stale, skips peft's wrap policy, and lacks the optimizer that
        accelerate wants for FSDP2. `train` then strips or prepares the sharded model again. This patch shards once,
        as `train` would, and has `train` keep the result. Delete it when Trainer does.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"transformers": Range()},
    targets=(
        Wrap("transformers.trainer", "Trainer._wrap_model", wrap_model),
        Wrap("transformers.trainer", "Trainer._inner_training_loop", inner_training_loop),
        Wrap("transformers.modeling_utils", "unwrap_model", unwrap_model),
    ),
    upstream="https://github.com/huggingface/transformers/issues/39961",
)


_DTYPES = {"fp16_full_eval": "float16", "bf16_full_eval": "bfloat16"}


def _has_run_sharded(model: Module) -> bool:
    """Until its first pass, a model that `from_pretrained` has sharded can be cast."""
    return is_loaded_sharded(model) and any(is_root(state_of(unit)) for unit in units(model))


def evaluation_loop(original: Original, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
    option = next((name for name in _DTYPES if getattr(trainer.args, name)), None)
    if option is None or trainer.is_in_train or not (trains_with_fsdp(trainer) or _has_run_sharded(trainer.model)):
        return original(trainer, *args, **kwargs)
    import torch

    note(FULL_EVAL_CAST.id, f"{option} casts no shard")
    dtype = getattr(torch, _DTYPES[option])
    if not is_sharded(trainer.model):
        trainer.model.to(dtype)
    methods = {}
    if all(p.dtype == dtype for p in trainer.model.parameters() if p.is_floating_point()):
        # A subclass may cast its inputs by this option.
        methods["prediction_step"] = overriding(trainer.args, {option: True})(trainer.prediction_step)
    else:
        warn_once(f"{option} cannot cast a sharded model, so it is evaluated in the precision that it trains in")
    with overriding(trainer.args, dict.fromkeys(_DTYPES, False)), overriding(trainer, methods):
        return original(trainer, *args, **kwargs)


FULL_EVAL_CAST = Patch(
    id="full-eval-cast",
    fixes="bf16_full_eval and fp16_full_eval neither round nor break a sharded model",
    symptom='With bf16_full_eval, evaluate() after train() fails with "Expected out tensor to have dtype", '
    '"attempting to assign a gradient with dtype" or "Invalid usage of tensors with different dtypes"',
    cause="""
        With `bf16_full_eval` or `fp16_full_eval`, an evaluation outside `train()` casts the whole model in place. On
        a sharded model that rounds the shards under FSDP's own records, and the pass crashes. This patch casts a
        model that is not sharded yet, as one process would, and leaves a sharded one alone. Delete it when Trainer
        does.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"transformers": Range()},
    targets=(
        Wrap("transformers.trainer", "Trainer.evaluation_loop", evaluation_loop),
        Wrap("transformers.trainer", "Trainer.prediction_loop", evaluation_loop, optional=True),
    ),
)


def loop_over_shared_batches(original: Original, trainer: Trainer, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    if tensor_ranks(trainer) == 1 or not keeps_rows_whole(trainer) or has_own_gather(trainer):
        return original(trainer, dataloader, *args, **kwargs)
    announce(SHARED_BATCHES.id, "an evaluation counts each row once, and not once for each tensor-parallel rank")
    with each_row_once(trainer, dataloader, tensor_ranks(trainer)):
        return original(trainer, dataloader, *args, **kwargs)


SHARED_BATCHES = Patch(
    id="tensor-parallel-predict",
    fixes="under FSDP with tensor parallelism, predict and compute_metrics get each row once, in order",
    symptom="trainer.predict returns more rows than the dataset has: batches repeat, and the last rows are missing",
    cause="""
        Tensor-parallel ranks share a batch, but Trainer gathers predictions from all ranks. Each batch then appears
        several times, and the cut that should drop the last batch's padding drops real rows. This patch keeps one
        copy of each batch. Delete it when Trainer gathers over the data-parallel ranks only.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range("4.56.0")},
    targets=(Wrap("transformers.trainer", "Trainer.evaluation_loop", loop_over_shared_batches),),
)
