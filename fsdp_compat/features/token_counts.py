"""What the patches need to know about Trainer's `num_items_in_batch`."""

from typing import Any

from fsdp_compat.fsdp import dynamo
from fsdp_compat.fsdp.tensors import as_plain_tensors, is_being_compiled
from fsdp_compat.fsdp.units import is_sharded

_MOVES = {"to", "detach", "contiguous", "clone"}
_LOOKS = {"__get__", "__hash__", "is_floating_point", "is_complex", "size", "dim", "numel", "stride", "record_stream"}


def has_sharded_model(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled) and is_sharded(trainer.model)


def shards_data_only(trainer: Any) -> bool:
    """Does this Trainer use FSDP, with no tensor, context or sequence parallelism that shares a batch among ranks?"""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    shared = getattr(config, "non_data_parallel_size", 1) * (getattr(trainer.model, "_tp_size", None) or 1)
    return bool(trainer.is_fsdp_enabled) and shared == 1


def multiplies_by_ranks(trainer: Any) -> bool:
    """Does the count cover several ranks? Trainer then multiplies the loss by their number."""
    return bool(getattr(trainer.args, "average_tokens_across_devices", False)) and trainer.args.world_size > 1


def watched(count: Any, device: Any) -> tuple[Any, list[str]]:
    """The count as a tensor, and a list that will receive each operation that reads its value."""
    import torch

    reads: list[str] = []
    is_traced = getattr(torch.compiler, "is_dynamo_compiling", bool)

    class Count(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = function.__name__
            # torch.compile examines its inputs in many ways before it traces what the model does with this one.
            if name not in _MOVES and name not in _LOOKS and (is_traced() or not is_being_compiled()):
                reads.append(name)
            with as_plain_tensors():
                result = function(*args, **(kwargs or {}))
            return result.as_subclass(Count) if name in _MOVES else result

    dynamo.allow_tracing(Count)
    return torch.as_tensor(count, device=device).as_subclass(Count), reads
