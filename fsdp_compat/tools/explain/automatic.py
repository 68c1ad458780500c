"""FSDP_COMPAT_EXPLAIN=1: rank 0 prints each model's report when FSDP first uses the model.

Only then is it known which unit is the root, and the optimizer exists. It is still before the first gather, and so
before a job can run out of memory there.
"""

import sys
import weakref
from typing import Any

from fsdp_compat.engine.messages import warn_once
from fsdp_compat.engine.record import Original, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.states import modules_of
from fsdp_compat.fsdp.tensors import is_shard

_optimizers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_trainers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def targets() -> tuple[Wrap, ...]:
    return (
        Wrap("torch.optim.optimizer", "Optimizer.add_param_group", _remember_optimizer),
        Wrap("transformers.trainer", "Trainer.create_accelerator_and_postprocess", _remember_trainer),
        *events.first_use(lambda root: _print_report(modules_of(root)[0])),
    )


def _remember_optimizer(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    _optimizers.add(optimizer)
    return original(optimizer, *args, **kwargs)


def _remember_trainer(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    _trainers.add(trainer)
    return original(trainer, *args, **kwargs)


def _print_report(model: Any) -> None:
    import torch.distributed as dist

    if dist.get_rank() != 0:
        return
    try:
        print(f"\n{_report(model)}\n", file=sys.stderr, flush=True)
    except Exception as error:  # raising on rank 0 alone would hang the others, for the sake of a printout
        warn_once(f"FSDP_COMPAT_EXPLAIN could not describe this model: {error!r}")


def _report(model: Any) -> Any:
    from fsdp_compat.tools.explain.build import report_on
    from fsdp_compat.tools.explain.job import ExplainedJob, plain_optimizer

    modules = set(model.modules())
    trainer = next((trainer for trainer in _trainers if trainer.model in modules), None)
    optimizer = plain_optimizer(trainer.optimizer) if trainer else _optimizer_of(model)
    return report_on(ExplainedJob(model, optimizer, trainer))


def _optimizer_of(model: Any) -> Any:
    """Find the one with the model's parameters. Failing that, one that holds no sharded model's is likely stale."""
    mine = set(map(id, model.parameters()))
    held = {found: [param for group in found.param_groups for param in group["params"]] for found in _optimizers}
    own = [found for found, params in held.items() if not mine.isdisjoint(map(id, params))]
    if own or len(held) != 1:
        return next(iter(own), None)
    ((only, params),) = held.items()
    sharded = any(map(is_shard, params))
    return None if sharded or not any(param.requires_grad for param in model.parameters()) else only
