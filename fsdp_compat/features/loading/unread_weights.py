"""Parameters that get their values from a mapped file only when something asks for them."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from typing import Any

import torch

from fsdp_compat.engine import marks
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import DType, Module, Tensor
from fsdp_compat.fsdp.tensor_table import TensorTable
from fsdp_compat.fsdp.tensors import as_plain_tensors, map_tensors, users_of_memory

_SOURCE = "_fsdp_compat_source"
_unread = TensorTable()
_FACTS = {
    "dtype",
    "shape",
    "device",
    "ndim",
    "requires_grad",
    "is_meta",
    "is_cuda",
    "is_cpu",
    "is_leaf",
    "grad",
    "layout",
}
_FACTS |= {"requires_grad_", "numel", "dim", "size", "element_size", "is_floating_point", "is_complex", "__hash__"}
_FACTS |= {"data_ptr", "is_contiguous", "stride", "grad_fn", "retains_grad", "nbytes", "itemsize", "__len__"}


class Unread(torch.nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries replace a weight by `type(weight)(values)`, and such a one has nothing to read."""
        return torch.nn.Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = function.__name__ in ("__get__", "__set__")
        if getattr(function.__self__ if is_attribute else function, "__name__", "") not in _FACTS:
            map_tensors(lambda tensor: _read(tensor) if type(tensor) is cls else None, (args, kwargs))
        with as_plain_tensors():
            return function(*args, **kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        _read(self)
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        _read(self)
        return self.__deepcopy__(memo)


class MappedFiles:
    """A map outlives its file's removal or replacement, but shows what is later written into the file itself."""

    def __init__(self, paths: list[str]) -> None:
        self.stamps = {path: os.stat(path) for path in paths}

    def check(self) -> None:
        for path, then in self.stamps.items():
            now = os.stat(path) if os.path.exists(path) else then
            if os.path.samestat(now, then) and now.st_mtime_ns != then.st_mtime_ns:
                raise FsdpCompatError(
                    f"{path} was written to after from_pretrained, and this rank has yet to read its weights. Write to "
                    "another file, or turn cpu_ram_efficient_loading off."
                )


def untouched_zeros(shape: Any, dtype: DType) -> Any:
    """They take no memory until they are written to."""
    pages = mmap.mmap(-1, max(shape.numel() * dtype.itemsize, 8), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype)[: shape.numel()].view(shape)


class FreeZeros(torch.overrides.TorchFunctionMode):
    """Inside, `zeros_like(parameter, device="cpu")` takes no memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_wanted = function is torch.zeros_like and kwargs == {"device": "cpu"}
        if is_wanted and type(args[0]) is torch.nn.Parameter and args[0].is_contiguous():
            return untouched_zeros(args[0].shape, args[0].dtype)
        return function(*args, **kwargs or {})


def convert_on_use(parameter: Tensor, dtype: DType, files: MappedFiles) -> None:
    source, parameter.data = parameter.data, untouched_zeros(parameter.shape, dtype)
    _mark(parameter, (source, files, users_of_memory(parameter)))


@contextlib.contextmanager
def left_unread(models: list[Module]) -> Iterator[None]:
    """FSDP is about to overwrite them. One that it replaces may be in use elsewhere, and is read on use again."""
    for parameter in _unread.tensors():
        if type(parameter) is Unread and _has_alias(parameter):
            _read(parameter)
    sources = {p: _forget(p) for model in models for p in model.parameters() if type(p) is Unread}
    yield
    for parameter in sources.keys() - {p for model in models for p in model.parameters()}:
        if type(parameter) is torch.nn.Parameter and parameter.is_cpu:
            _mark(parameter, sources[parameter])


def _mark(parameter: Tensor, source: Any) -> None:
    parameter.__class__, vars(parameter)[_SOURCE] = Unread, source
    _unread.set(parameter, True)
    marks.on_undo("unread-weights", _unread, _read_all)


def _forget(parameter: Tensor) -> Any:
    parameter.__class__ = torch.nn.Parameter
    _unread.discard(parameter)
    return vars(parameter).pop(_SOURCE)


def _read(parameter: Tensor) -> None:
    vars(parameter)[_SOURCE][1].check()
    has_alias, source = _has_alias(parameter), _forget(parameter)[0]
    with torch.inference_mode(False):
        if has_alias:
            parameter.data.copy_(source)
        else:
            parameter.data = source.to(parameter.dtype)


def _has_alias(parameter: Tensor) -> bool:
    """`other.data = parameter` takes its memory, and is the one use that torch does not report."""
    with as_plain_tensors():
        return users_of_memory(parameter) > vars(parameter)[_SOURCE][2]


def _read_all(unread: TensorTable) -> None:
    for parameter in unread.tensors():
        if type(parameter) is Unread:
            with contextlib.suppress(FsdpCompatError):  # its file has changed, and its first use must still say so
                _read(parameter)
