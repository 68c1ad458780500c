"""Runs a plan as rank 0 on the hollow card, and reads the result from the ledger."""

import copy
import dataclasses
import functools
import os
from typing import Any

import torch
import transformers as tf
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from huggingface_hub.utils import HFValidationError

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.rig import cpu_for_cuda
from fsdp_compat.rig.sim.hollow import libraries
from fsdp_compat.rig.sim.hollow.ledger import Phase, Use, ledger
from fsdp_compat.rig.sim.hollow.tensors import CARD, block_of
from fsdp_compat.tools.explain import explain
from fsdp_compat.tools.fit import script
from fsdp_compat.tools.fit.plan import FitPlan

_STEPS = 2  # the optimizer has no state in the first
_MOST_BATCHES = 3  # a step's first, its last, and one that is like all those between
_SETTING_UP = {Phase.LOADING, Phase.WRAP}


def run(fields: dict[str, Any]) -> dict[str, Any]:
    plan = FitPlan(**fields)
    os.environ.update(WORLD_SIZE=str(plan.ranks), LOCAL_WORLD_SIZE=str(min(plan.ranks, plan.ranks_per_node)))
    os.environ.update(MASTER_PORT="29500", HF_DEACTIVATE_ASYNC_LOAD="1")  # other threads would not see the card
    if name := os.environ.get("ACCELERATE_MIXED_PRECISION"):
        os.environ["ACCELERATE_MIXED_PRECISION"] = cpu_for_cuda.precision(name)
    config = _config(plan)
    libraries.enable()
    shortened = dataclasses.replace(plan, accumulation=min(plan.accumulation, _MOST_BATCHES))
    arguments = script.arguments(shortened, str(rig.scratch()), _STEPS, use_cpu=True)
    model = _load(plan, config)
    ledger.phase = Phase.WRAP
    _follow_phases(model)
    trainer = script.trainer(shortened, model, arguments)
    try:
        trainer.train()
    except (IndexError, RuntimeError) as error:
        if plan.sequence_length <= (positions := getattr(config, "max_position_embeddings", plan.sequence_length)):
            raise
        hint = f"The model has {positions} positions, so try a smaller --sequence-length."
        raise FsdpCompatError(f"the job stops with: {str(error).rstrip('.')}. {hint}") from error

    job = explain(trainer).to_dict()
    job["settings"]["accumulation_steps"] = str(plan.accumulation)
    return _figures() | {"optimizer": arguments.optim.value, "explain": job}


def _config(plan: FitPlan) -> Any:
    try:
        config = tf.AutoConfig.from_pretrained(plan.model, trust_remote_code=False)
    except Exception as error:
        reason = str(error)
        if isinstance(error.__cause__ or error.__context__ or error, HFValidationError):
            reason = "it is no folder here, and no name of a model on the Hub."
        elif "trust_remote_code" in reason:
            reason = "it needs code of its own, which fit does not run. Name a model that transformers has built in."
        raise FsdpCompatError(f"the config of {plan.model!r} cannot be read: {reason}") from error
    if quantized := getattr(config, "quantization_config", None):
        raise FsdpCompatError(
            f"{plan.model} is stored quantized, with {quantized.get('quant_method', 'bitsandbytes')}. "
            "Name the unquantized model, and for bitsandbytes' 4 bits pass --load-in-4bit"
        )
    return config


def _load(plan: FitPlan, config: Any) -> Any:
    """The real `from_pretrained` decides the dtype and what is quantized. Only the files are hollow."""
    _, kind = script.task_of(config)
    with torch.device("meta"):
        blank = kind(copy.deepcopy(config))
    blank.tie_weights()
    stored = script.stored_dtype(config)
    once = {id(tensor): (name, tensor) for name, tensor in reversed(blank.state_dict(keep_vars=True).items())}
    files = {name: _stored_like(tensor, stored) for name, tensor in once.values()}
    blocks = set(filter(None, map(block_of, files.values())))
    model = kind.from_pretrained(None, config=config, state_dict=files, **script.loading_options(plan, CARD))
    for block in blocks.difference(map(block_of, model.parameters())):
        block.use = Use.FILE
    return model


def _stored_like(blank: Any, dtype: Any) -> Any:
    """Random floats get no values on this card."""
    if blank.is_floating_point():
        return torch.randn(blank.shape, dtype=dtype)
    return torch.zeros(blank.shape, dtype=blank.dtype)


def _follow_phases(model: Any) -> None:
    def during(phase: Phase, original: Original, *args: Any, **kwargs: Any) -> Any:
        ledger.phase = phase
        return original(*args, **kwargs)

    def backward(original: Original, *args: Any, **kwargs: Any) -> Any:
        return during(Phase.LOSS if ledger.phase is Phase.LOSS else Phase.BACKWARD, original, *args, **kwargs)

    def step(original: Original, *args: Any, **kwargs: Any) -> None:
        during(Phase.STEP, original, *args, **kwargs)
        ledger.phase = Phase.FORWARD  # the next batches come to the card first

    def after_head(head: Any, inputs: Any, logits: Any) -> None:
        ledger.phase = Phase.LOSS
        began, width = len(ledger.changes), logits.numel()
        if block := block_of(logits):
            block.used_as(Use.LOGITS)

        def end_loss(gradient: Any) -> None:
            for block, change, _ in ledger.changes[began:]:
                if change >= width:  # at least a byte for each logit
                    block.used_as(Use.LOGITS)
            ledger.phase = Phase.BACKWARD

        logits.register_hook(end_loss)

    intercept(tf.Trainer, "training_step", functools.partial(during, Phase.FORWARD))
    intercept(Accelerator, "backward", backward)
    intercept(Accelerator, "clip_grad_norm_", functools.partial(during, Phase.CLIPPING))
    intercept(AcceleratedOptimizer, "step", step)
    if head := model.get_output_embeddings():
        head.register_forward_hook(after_head)


def _figures() -> dict[str, Any]:
    peak = ledger.peak(on_card=True)
    uses = [use for use in Use if use is not Use.FILE]
    parts = {use.value: peak.parts[use] for use in uses}
    loading, training = (ledger.peak(False, phases).size for phases in (_SETTING_UP, set(Phase) - _SETTING_UP))
    return {
        "bytes": parts | {"peak": peak.size, "host_loading": loading, "host_training": training},
        "most_bytes": {use.value: peak.most[use] for use in uses},
        "when": peak.phase.value,
    }
