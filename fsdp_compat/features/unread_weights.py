"""Parameters whose values are read from disk only when something asks for them."""

import functools
import mmap
from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat.fsdp.tensors import as_plain_tensors, map_tensors

_SOURCE = "_fsdp_compat_source"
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
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = function.__name__ in ("__get__", "__set__")
        if getattr(function.__self__ if is_attribute else function, "__name__", "") not in _FACTS:
            map_tensors(lambda tensor: type(tensor) is cls and vars(tensor)[_SOURCE](), (args, kwargs))
        with as_plain_tensors():
            return function(*args, **kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        vars(self)[_SOURCE]()
        return self.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        vars(self)[_SOURCE]()
        return self.__deepcopy__(memo)


def untouched_zeros(like: Any) -> Any:
    """They take no memory until they are written to."""
    pages = mmap.mmap(-1, max(like.numel() * like.element_size(), 8), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype)[: like.numel()].view(like.shape)


def read_on_use(model: Any, load: Callable[[], Any]) -> None:
    """The first use of any value reads them all, from the model that `load` gives."""
    parameters = {name: p for name, p in model.named_parameters() if type(p) is torch.nn.Parameter}
    source = functools.partial(_read, parameters, load)
    for parameter in parameters.values():
        parameter.__class__, vars(parameter)[_SOURCE] = Unread, source


def leave_unread(parameters: Any) -> None:
    """For parameters whose values will come from elsewhere."""
    for parameter in parameters:
        if type(parameter) is Unread:
            parameter.__class__ = torch.nn.Parameter
            delattr(parameter, _SOURCE)


def _read(parameters: dict[str, Any], load: Callable[[], Any]) -> None:
    unread = {name: parameter for name, parameter in parameters.items() if type(parameter) is Unread}
    with torch.random.fork_rng([]), torch.inference_mode(False):
        loaded = load()
        leave_unread(unread.values())
        for name, parameter in unread.items():
            if not (value := loaded.get_parameter(name)).is_meta:
                parameter.data = value.data
