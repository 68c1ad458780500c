"""Makes the tensors of the card and of the host, and enters their storages in the ledger."""

import mmap
import weakref
from typing import Any, NamedTuple

import numpy
import torch

from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.rig.sim.hollow.ledger import Allocation, Use, ledger

HOST, CARD = torch.device("cpu"), torch.device("cpu", 0)


class Form(NamedTuple):
    """All that there is to a tensor with no values."""

    shape: Any
    strides: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, tensor: Any) -> "Form":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    @property
    def nbytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    def on_meta(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class _Indexed(torch.Tensor):
    """torch drops a CPU device's index everywhere but in a wrapper, whose views are plain tensors that keep it."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    __torch_dispatch__ = classmethod(lambda *args: NotImplemented)


def tensors_in(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def block_of(tensor: Any) -> Allocation | None:
    """None for a constant that torch has made from Python's numbers."""
    return getattr(tensor.untyped_storage(), "block", None)


def has_values(tensor: Any) -> bool:
    return not (block := block_of(tensor)) or block.has_values


def without_values(form: Form, device: Any) -> Any:
    # Pages that cannot be written take no memory. They give the tensor its own address, by which ties are found.
    pages = mmap.mmap(-1, form.nbytes or 1, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return _entered(form, device, numpy.frombuffer(pages, numpy.uint8).ctypes.data, pages, False)


def with_values(values: Any, device: Any) -> Any:
    return _entered(Form.of(values), device, values.data_ptr(), values, True)


def readable(tensor: Any) -> Any:
    """The same values on the host, for kernels, which refuse a device with an index."""
    storage = tensor.untyped_storage()
    if tensor.device == HOST:
        return tensor
    return _over(Form.of(tensor), _storage(storage.data_ptr(), HOST, storage.nbytes()), tensor.storage_offset())


def follow_storages() -> None:
    """FSDP frees a gathered unit by resizing its storage to nothing. Here the addresses stay, and the size changes."""

    def resize(original: Original, storage: Any, size: int) -> Any:
        if not (block := getattr(storage, "block", None)):
            return original(storage, size)
        ledger.resize(block, size)
        if size:
            block.use = Use.GATHERED
        return storage

    def size(original: Original, storage: Any) -> int:
        return storage.block.size if hasattr(storage, "block") else original(storage)

    def clone(original: Original, storage: Any) -> Any:
        """For `deepcopy`."""
        return _over(Form((storage.nbytes(),), (1,), torch.uint8), storage).clone().untyped_storage()

    intercept(torch.UntypedStorage, "clone", clone)
    intercept(torch.UntypedStorage, "resize_", resize)
    intercept(torch.UntypedStorage, "nbytes", size)
    intercept(torch.UntypedStorage, "size", size)


_storage = torch._C._construct_storage_from_data_pointer


def _entered(form: Form, device: Any, address: int, memory: object, has_values: bool) -> Any:
    storage = _storage(address, device, size := form.nbytes)
    storage.memory, storage.block = memory, ledger.allocate(size, device == CARD, has_values)
    weakref.finalize(storage, ledger.resize, storage.block, 0)
    return _over(form, storage)


def _over(form: Form, storage: Any, offset: int = 0) -> Any:
    with torch._C._DisableTorchDispatch():
        blank = torch.Tensor._make_wrapper_subclass(_Indexed, (0,), dtype=form.dtype, device=storage.device)
        return blank.view(0).data.set_(storage, offset, form.shape, form.strides)
