"""A tensor that reports each kernel that reads it, also from TorchScript, C++ or a compiled graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_MOVES = {"_to_copy", "detach", "clone", "alias", "lift_fresh"}


class Watched(torch.Tensor):
    """Copies of it are watched too. Every other result is a plain tensor."""

    inner: Any
    report: Callable[[str], object]
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner: Any, report: Callable[[str], object]) -> "Watched":
        made = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        made.inner, made.report = inner, report
        return made

    def __repr__(self, **_: Any) -> str:
        return repr(self.inner)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.inner.__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.add(0).tolist()

    def numpy(self, **options: Any) -> Any:
        return self.add(0).numpy(**options)

    def __tensor_flatten__(self) -> Any:
        return ["inner"], _Constant(self.report)

    @staticmethod
    def __tensor_unflatten__(parts: Any, context: Any, *_: Any) -> "Watched":
        return Watched(parts["inner"], context.value)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        met: list[Watched] = []

        def unwrap(tensor: Watched) -> Any:
            met.append(tensor)
            return tensor.inner

        args, kwargs = tree_map_only(Watched, unwrap, (args, kwargs or {}))
        result, name = function(*args, **kwargs), function.overloadpacket.__name__
        if name in _MOVES:
            return Watched(result, met[0].report)
        if function.namespace != "prim" and name != "record_stream":
            met[0].report(name)
        return result


class _Constant:
    """torch.compile copies and compares what it is told of a subclass."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: Any) -> "_Constant":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self.value == other.value
