"""Notices that some plain tensors are used, without putting others in their place."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.fsdp.tensors import as_plain_tensors

_listeners: list[Callable[[], object]] = []


@torch.compiler.assume_constant_result  # so it runs while a caller is traced, and stays out of the graph
def _tell() -> bool:
    _listeners[-1]()
    return True


class _Noticed(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _tell()
        with as_plain_tensors():
            return function(*args, **kwargs or {})


@contextlib.contextmanager
def noticing_reads(tensors: list[Tensor], on_read: Callable[[], object]) -> Iterator[None]:
    """Inside the block, call `on_read` ahead of each use of any of them, even of its shape."""
    _listeners.append(on_read)
    for tensor in tensors:
        tensor.__class__ = _Noticed
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.__class__ = torch.Tensor
        _listeners.pop()
