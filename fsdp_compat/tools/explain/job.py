"""Finds the model, the optimizer and the accelerate settings behind what the user passed to `explain`."""

import gc
import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.engine import this_process
from fsdp_compat.fsdp.units import is_fsdp1, is_managed, is_unit

ACCUMULATION_PATCH = "sharded-accumulation"


@dataclass(frozen=True)
class ExplainedJob:
    model: Any
    optimizer: Any
    trainer: Any

    @property
    def rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else 0

    @property
    def ranks(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    @property
    def plugin(self) -> Any:
        return _accelerate_state("AcceleratorState").get("fsdp_plugin")

    @property
    def accumulation_steps(self) -> int:
        return self.trainer.args.gradient_accumulation_steps if self.trainer else _accumulation().get("num_steps", 1)

    @property
    def shards_accumulation(self) -> bool:
        return this_process.registry.is_on(ACCUMULATION_PATCH)

    def will_skip_reduction(self, fsdp: int | None) -> bool:
        """Do the batches of a step, but for the last, run in `no_sync`, unless the patch steps in?"""
        if self.accumulation_steps < 2 or not self.plugin:
            return False
        if fsdp == 2 and not _mentions("accelerate.accelerator", "set_requires_gradient_sync"):
            return False
        # Some Trainers enter `no_sync` themselves, and never look at this option.
        obeyed = not self.trainer or _mentions("transformers.trainer", "sync_each_batch", "accelerator.accumulate(")
        return not (_accumulation().get("sync_each_batch") and obeyed)


def job_of(subject: Any, optimizer: Any) -> ExplainedJob:
    trainer = subject if hasattr(subject, "model_wrapped") and not isinstance(subject, torch.nn.Module) else None
    model = trainer.model_wrapped if trainer else subject
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"explain takes a torch.nn.Module or a Trainer, not {type(subject).__name__}")
    if optimizer is None and trainer:
        optimizer = trainer.optimizer
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"the second argument of explain is an optimizer, not {type(optimizer).__name__}")
    return ExplainedJob(_outermost(model), plain_optimizer(optimizer), trainer)


def plain_optimizer(optimizer: Any) -> Any:
    """Take off accelerate's wrapper."""
    return getattr(optimizer, "optimizer", optimizer)


def _outermost(model: Any) -> Any:
    """Users keep the module that they gave to FSDP1, which holds no link to the wrapper that now owns its weights."""
    if is_unit(model) or not is_managed(model):
        return model
    wrappers = [found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module) and is_fsdp1(found)]
    around = [wrapper for wrapper in wrappers if any(module is model for module in wrapper.modules())]
    return max(around, key=lambda wrapper: len(list(wrapper.modules())), default=model)


def _accelerate_state(name: str) -> dict[str, Any]:
    return getattr(getattr(sys.modules.get("accelerate.state"), name, None), "_shared_state", {})


def _accumulation() -> dict[str, Any]:
    return _accelerate_state("GradientState").get("plugin_kwargs", {})


def _mentions(module: str, *phrases: str) -> bool:
    try:
        source = inspect.getsource(sys.modules[module])
    except OSError:  # installed without sources: assume a recent release
        return True
    return any(phrase in source for phrase in phrases)
