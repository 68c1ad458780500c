"""Methods for DTensor with which a write to some rows of an FSDP2 shard reaches the ranks that hold them."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.engine.messages import announce
from fsdp_compat.fsdp.dtensor_parts import as_dtensor, is_a_gathered_view, own_part
from fsdp_compat.fsdp.tensor_table import TensorTable
from fsdp_compat.fsdp.tensors import as_plain_tensors, edits_of, is_compiling, leaves, local_part, replicated
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks

ID = "indexed-writes"
_REACHES = "a write to some rows of a sharded tensor reaches the ranks that hold them"
_VIEWS = ("__getitem__", "select", "narrow", "chunk", "split", "unbind")
_meshes: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by id, since two may be equal
_write_backs = TensorTable()  # for each `GatheredRows`, the call that sends its values to the shards


def watch(mesh: Any) -> None:
    """DTensor gets the methods only now, so that a job without FSDP2 never meets them."""
    _meshes[id(mesh)] = mesh
    for name, method in _METHODS.items():
        if name not in vars(DTensor):
            setattr(DTensor, name, method)
    marks.on_undo(ID, _write_backs, _withdraw)


class GatheredRows(DTensor):
    """What DTensor returns as a view of a sharded dimension. It is a plain DTensor for the length of each operation."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        views = list({id(value): value for value in leaves((args, kwargs)) if type(value) is cls}.values())
        if not views:
            with as_plain_tensors():
                return function(*args, **kwargs or {})
        for view in views:
            view.__class__ = DTensor
        try:
            versions = list(map(edits_of, views))
            result = function(*args, **kwargs or {})
            for view, version in zip(views, versions, strict=True):
                if write_back := _write_backs.get(view):
                    write_back.follow(view, result, is_edited=edits_of(view) != version)
            return result
        finally:
            for view in views:
                view.__class__ = cls


del GatheredRows.__slots__  # `dcp.async_save` copies the slots that this attribute lists, and needs DTensor's


class WriteBack:
    def __init__(self, tensor: Tensor, rows: Tensor, take: Callable[[Any], Any]) -> None:
        self.tensor, self.take = tensor, take
        self.rows = rows.detach()  # the same values in another object, since the table would keep this one alive

    def attach(self, view: Tensor) -> None:
        _write_backs.set(view, self)
        view.__class__ = GatheredRows

    def write(self) -> None:
        """The rows have been gathered already, so each rank takes its own from them."""
        announce(ID, _REACHES)
        with torch.no_grad():
            own = local_part(self.tensor)
            values, is_written = own.new_empty(self.tensor.shape), own.new_zeros(self.tensor.shape, dtype=torch.bool)
            self.take(values).copy_(_whole(self.rows))
            self.take(is_written).fill_(True)
            own.copy_(own_part(self.tensor, values).where(own_part(self.tensor, is_written), own))
        _pass_outward(self.tensor)

    def follow(self, view: Tensor, result: Any, is_edited: bool) -> None:
        if is_edited:
            self.write()
        memory = local_part(view).untyped_storage()
        for value in leaves(result):  # such as its `data`, or a part of it
            if type(value) is DTensor and value is not view and local_part(value).untyped_storage() is memory:
                self.attach(value)


def _viewing(name: str) -> Callable[..., Any]:
    stock = getattr(torch.Tensor, name)

    def view(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_writable_shard(tensor):
            return stock(tensor, *args, **kwargs)

        def take(position: int, whole: Tensor) -> Any:
            return leaves(stock(whole, *args, **kwargs))[position]

        try:
            result = stock(tensor, *args, **kwargs)
        except NotImplementedError:  # older DTensor cannot take a single row
            if name not in ("__getitem__", "select") or any(map(torch.is_tensor, leaves((args, kwargs)))):
                raise
            result = as_dtensor(take(0, _whole_after_roll_call(tensor)), tensor.device_mesh)
            WriteBack(tensor, result, functools.partial(take, 0)).attach(result)
            return result
        for position, rows in enumerate(leaves(result)):
            if is_a_gathered_view(rows, tensor):
                WriteBack(tensor, rows, functools.partial(take, position)).attach(rows)
        return result

    return view


def _assign(tensor: Tensor, index: Any, value: Any) -> None:
    if not _is_writable_shard(tensor):
        return torch.Tensor.__setitem__(tensor, index, value)
    if not _cuts_shards(tensor, index):
        try:
            return torch.Tensor.__setitem__(tensor, index, value)
        except NotImplementedError:  # older DTensor cannot take a single column
            if any(isinstance(entry, DTensor) for entry in leaves(index)):
                raise
    announce(ID, _REACHES)
    with torch.no_grad():
        whole = _whole_after_roll_call(tensor)
        whole[index] = _whole(value) if isinstance(value, DTensor) else value
        local_part(tensor).copy_(own_part(tensor, whole))
    _pass_outward(tensor)


def _is_writable_shard(tensor: Tensor) -> bool:
    """Is it a weight, a gradient or the like on a mesh of FSDP2's, with values, and outside autograd?"""
    if (
        is_compiling()
        or type(tensor) not in (DTensor, GatheredRows)
        or (tensor.requires_grad and torch.is_grad_enabled())
    ):
        return False
    own = local_part(tensor)
    if type(own) is not torch.Tensor or own.is_meta or torch.is_inference_mode_enabled() or own.is_inference():
        return False
    is_partial = any(placement.is_partial() for placement in tensor.placements)
    return not is_partial and tensor.device_mesh in _meshes.values()


def _cuts_shards(tensor: Tensor, index: Any) -> bool:
    """Does the index pick among the entries of a sharded dimension? DTensor serves a mask that is sharded too."""
    entries = [entry for entry in (index if isinstance(index, tuple) else (index,)) if entry is not None]
    if any(isinstance(entry, DTensor) for entry in entries):
        return False
    picks: list[Any] = []
    for entry in entries:
        picks += [slice(None)] * (tensor.ndim - len(entries) + 1) if entry is ... else [entry]
    sharded = {placement.dim for placement in tensor.placements if not placement.is_replicate()}
    return any(
        not isinstance(pick, slice) or len(range(size)[pick]) < size
        for dim, (pick, size) in enumerate(zip(picks, tensor.shape, strict=False))
        if dim in sharded
    )


def _whole(tensor: Tensor) -> Any:
    with torch.no_grad():
        whole = replicated(tensor).to_local()
    return whole.wait() if hasattr(whole, "wait") else whole


def _whole_after_roll_call(tensor: Tensor) -> Any:
    """Stock refuses some of these calls at once, so a rank that makes one alone must not hang."""
    for group, placement in zip(tensor.device_mesh.get_all_groups(), tensor.placements, strict=True):
        if not placement.is_replicate():
            wait_for_all_ranks("Indexing a sharded tensor", "Do it on every rank.", group, often_alone=True)
    return _whole(tensor)


def _pass_outward(tensor: Tensor) -> None:
    if outer := _write_backs.get(tensor):
        outer.write()


def _withdraw(write_backs: TensorTable) -> None:
    for view in write_backs.tensors():
        view.__class__ = DTensor
    write_backs.clear()
    for name, method in _METHODS.items():
        if vars(DTensor).get(name) is method:
            delattr(DTensor, name)


_METHODS = {name: _viewing(name) for name in _VIEWS} | {"__setitem__": _assign}
