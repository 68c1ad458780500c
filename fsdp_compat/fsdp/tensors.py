"""Tensors, autograd and process groups, where torch has no public way. Imports no torch at the top."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fsdp_compat.engine.library_types import Tensor

NORM_OF_EACH = "_foreach_norm"


def is_dtensor(value: Any) -> bool:
    return hasattr(type(value), "device_mesh") and hasattr(type(value), "placements")


def replicates_implicitly() -> bool:
    """Is this inside DTensor's `implicit_replication`, where a plain tensor may meet a shard?"""
    from torch.distributed._tensor import DTensor

    return getattr(DTensor._op_dispatcher, "_allow_implicit_replication", False)


def local_part(tensor: Tensor) -> Any:
    """Unlike `to_local`, it adds nothing to the autograd graph."""
    return getattr(tensor, "_local_tensor", tensor)


def is_shard(parameter: Tensor) -> bool:
    return is_dtensor(parameter) or is_flattened(parameter)


def is_flattened(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def like_shard(values: Any, parameter: Tensor) -> Any:
    """This rank's values, shaped and sharded as the parameter is."""
    import torch

    values = values.view(local_part(parameter).shape)
    if not is_dtensor(parameter):
        return values
    shard = torch.empty_like(parameter, dtype=values.dtype)
    local_part(shard).copy_(values)
    return shard


def replicated(tensor: Tensor) -> Any:
    """A DTensor that holds the whole value on every rank. A collective, unless it does so already."""
    from torch.distributed._tensor import Replicate

    if all(placement.is_replicate() for placement in tensor.placements):
        return tensor
    on_device = tensor.to(tensor.device_mesh.device_type)  # with CPU offload the group may have no back end for it
    return on_device.redistribute(placements=[Replicate()] * len(tensor.placements)).to(tensor.device)


def edits_of(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


def version_of(tensor: Tensor) -> int | None:
    """As `edits_of`, for a tensor that may keep no count."""
    try:
        return tensor._version
    except RuntimeError:  # made in inference mode, which `is_inference` denies once FSDP1 has swapped its data
        return None


def users_of_memory(tensor: Tensor) -> int:
    """A count that rises with each further tensor on the same storage."""
    import torch

    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def norms_of(tensors: list[Tensor], order: float) -> list[Any]:
    import torch

    return torch._foreach_norm(tensors, order)


def scale_all(tensors: list[Tensor], factor: Any) -> None:
    import torch

    torch._foreach_mul_(tensors, factor)


def base_of(tensor: Tensor) -> Any:
    """The tensor that this one is a view of, or None."""
    return tensor._base


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    """Enters the containers that FSDP enters."""
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(change, value)


def tensors_in(value: Any) -> list[Any]:
    """List those that FSDP finds. Its own walk would rebuild each dataclass, and so run its `__post_init__`."""
    import torch

    found, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif dataclasses.is_dataclass(type(item)):
            waiting.extend(getattr(item, field.name, None) for field in dataclasses.fields(item))
        elif isinstance(item, dict | list | tuple | set):
            waiting.extend(item.values() if isinstance(item, dict) else item)
    return found[::-1]


def leaves(value: Any) -> list[Any]:
    """List what lies in nested containers of any class. Unlike FSDP's own walk, it rebuilds none of them."""
    if isinstance(value, Mapping):
        value = list(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


def is_in_fake_mode() -> bool:
    from torch._subclasses import FakeTensorMode
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    return any(isinstance(mode, FakeTensorMode) for mode in _get_current_dispatch_mode_stack())


def has_saved_tensor_hooks() -> bool:
    """Activation checkpointing has them around the code that it will run again."""
    import torch

    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in use"):
            return False
    except RuntimeError:
        return True


def as_plain_tensors() -> Any:
    """A block in which subclasses' `__torch_function__` is not called."""
    import torch

    return torch._C.DisableTorchFunctionSubclass()


def active_modes() -> list[Any]:
    """List this thread's torch function modes, the outermost first."""
    import torch

    return torch.overrides._get_current_function_mode_stack()


def integers_as_parameters() -> Any:
    """A block in which an integer DTensor can be made a parameter. Older FSDP2 asks for its gradient first."""
    import torch

    class Frozen(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.Tensor.requires_grad_ and not args[0].dtype.is_floating_point:
                return args[0]
            return function(*args, **kwargs or {})

    return Frozen()


def is_compiling() -> bool:
    import torch

    return hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling()


def backward_pass_id() -> int:
    """-1 outside one. Reentrant checkpointing runs passes of its own inside another."""
    import torch

    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_pass_id() != -1


def is_in_func_transform() -> bool:
    """Is this inside one of torch.func's, such as `grad` or `jvp`?"""
    import torch

    return torch._C._are_functorch_transforms_active()


def reductions_in(loss: Tensor) -> set[str]:
    """Tell of each of its terms whether it is a "sum", a "mean" or "unknown", as a sum that is divided is."""
    found, waiting = set(), [(loss.grad_fn, False)]
    while waiting:
        node, is_divided = waiting.pop()
        name, reduction = "" if node is None else node.name(), getattr(node, "_saved_reduction", 0)
        inputs = [each for each, _ in getattr(node, "next_functions", ()) if each is not None]
        if name.startswith(("Clone", "ToCopy", "View", "Neg", "MulBackward", "DivBackward")):
            waiting.append((inputs[0], is_divided or name.startswith("Div")))
        elif name.startswith(("AddBackward", "SubBackward")):
            waiting += [(term, is_divided) for term in inputs]
        elif name.startswith("Mean") or reduction == 1:
            found.add("mean")
        else:
            found.add("sum" if not is_divided and (name.startswith(("Sum", "Dot")) or reduction == 2) else "unknown")
    return found


def when_backward_ends(callback: Callable[[], object]) -> None:
    """Call inside the pass."""
    import torch

    torch.autograd.Variable._execution_engine.queue_callback(callback)


def default_store() -> Any:
    import torch.distributed as dist

    return dist.distributed_c10d._get_default_store()


def collective_timeout(group: Any) -> float:
    """In seconds."""
    try:
        return min(group._get_backend(device).options._timeout for device in group._device_types).total_seconds()
    except (AttributeError, RuntimeError, ValueError):  # a back end that does not tell
        return 600.0
