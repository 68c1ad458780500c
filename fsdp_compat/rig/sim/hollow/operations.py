"""Answers each of torch's operations with tensors of the right form, and computes only what may steer the job.

Token ids, positions, masks and counters have values. Weights have none, and so neither has anything made from them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.rig.sim.hollow import collectives, tensors
from fsdp_compat.rig.sim.hollow.ledger import Phase, Use, ledger
from fsdp_compat.rig.sim.hollow.tensors import CARD, HOST, Form, block_of, has_values, tensors_in

aten = torch.ops.aten
_MOST_FLOATS, _MOST_INTEGERS = 1 << 20, 1 << 25  # in a result that is computed
_COPIES = {"_to_copy", "copy_", "_foreach_copy_", "cat", "_chunk_cat", "constant_pad_nd"}
_CHOICES = {aten.topk.default, aten.argmax.default, aten.max.dim}
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE_MODE):  # DTensor tries each operation out at its unsharded size
            return operation(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a DTensor comes back as operations on its local part
        return _handler(operation)(operation, args, kwargs)


def unknown_number(dtype: Any) -> Any:
    """A loss or norm reads as 0, and a test for overflow as false. A count would decide what the job does next."""
    if not dtype.is_floating_point and dtype != torch.bool:
        raise FsdpCompatError("the job reads a count or an index that depends on values that fit lacks")
    return 0.0 if dtype.is_floating_point else False


@functools.cache
def _handler(operation: Any) -> Callable[[Any, Any, Any], Any]:
    if operation.namespace == "c10d":
        return collectives.among_equal_ranks
    if operation.namespace == "fsdp":
        return _in_steps
    special = {"add": _add, "add_": _accumulate, "detach": _accumulate, "resize_": _resize}
    special |= {"gemm_4bit": _in_steps, "wait_tensor": _wait}
    if found := special.get(operation._opname):
        return found
    is_view = operation.is_view or torch.Tag.inplace_view in operation.tags or operation._opname == "_unsafe_view"
    return _natively if is_view or operation.namespace == "profiler" else _run


def _natively(operation: Any, args: Any, kwargs: Any) -> Any:
    return operation(*args, **kwargs)


def _wait(operation: Any, args: Any, kwargs: Any) -> Any:
    return args[0]


def _add(operation: Any, args: Any, kwargs: Any) -> Any:
    """Autograd adds to a gradient that nothing else holds in place, except under a dispatch mode such as this."""
    result = _run(operation, args, kwargs)
    if torch._C._current_autograd_node() and not torch.is_grad_enabled() and (block := block_of(result)):
        block.replaces = block_of(args[0]) if torch.is_tensor(args[0]) and Form.of(args[0]) == Form.of(result) else None
    return result


def _accumulate(operation: Any, args: Any, kwargs: Any) -> Any:
    """With these operations autograd sets a parameter's `.grad`, or adds to it."""
    if type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad":
        for block in filter(None, map(block_of, tensors_in(args))):
            block.used_as(Use.GRADIENTS)
    return (_natively if operation.is_view else _run)(operation, args, kwargs)


def _resize(operation: Any, args: Any, kwargs: Any) -> Any:
    tensor, resized = args[0], torch.empty(args[1], dtype=args[0].dtype, device="meta")
    if not block_of(tensor) or resized.numel() <= tensor.numel():
        return operation(*args, **kwargs)
    if has_values(tensor) and _is_small(Form.of(resized)):
        return tensor.set_(tensors.with_values(tensors.readable(tensor).clone().resize_(args[1]), tensor.device))
    return tensor.set_(tensors.without_values(Form.of(resized), tensor.device))


def _in_steps(operation: Any, args: Any, kwargs: Any) -> Any:
    """On a GPU too, these are Python functions that call other operations."""
    with Operations():
        return operation.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


def _run(operation: Any, args: Any, kwargs: Any) -> Any:
    inputs = tensors_in((args, *kwargs.values()))
    places = [tensor.device for tensor in inputs]
    device = kwargs.get("device") or (CARD if CARD in places else places[0] if places else HOST)
    if device.type == "meta":
        return operation(*args, **kwargs)
    if CARD in places and HOST in places and operation._opname not in _COPIES:
        _check_devices(operation, inputs)
    names = (argument.name for argument in operation._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs if _written(operation) else {}
    written = tensors_in([given.get(name) for name in _written(operation)])
    is_known = all(map(has_values, inputs)) and operation.namespace != "_c10d_functional"
    if operation is aten.embedding.default and has_values(args[1]):
        _check_rows(args[0], tensors.readable(args[1]))

    if is_known and (_needs_values(operation) or _is_worth_computing(operation, args, kwargs, written)):
        result = operation(*_mapped(tensors.readable, args), **_mapped(tensors.readable, _placed(kwargs, HOST)))
        make = functools.partial(tensors.with_values, device=device)
    elif torch.Tag.data_dependent_output in operation.tags:
        return unknown_number(args[0].dtype if operation is aten._local_scalar_dense.default else torch.bool)
    else:
        for block in filter(None, map(block_of, written)):
            block.has_values = False
        result = _forms(operation, args, kwargs)
        make = functools.partial(tensors.without_values, device=device)
        if operation in _CHOICES:
            make = functools.partial(_even_choice, _choices(operation, args, kwargs), device)

    if written and operation._schema.returns and operation._schema.returns[0].alias_info:
        result = written[0] if len(operation._schema.returns) == 1 else tuple(written)
    else:
        result = _mapped(make, result)
    if operation._opname in _COPIES and ledger.phase in (Phase.FORWARD, Phase.LOSS, Phase.BACKWARD):
        _note_copy(inputs, written or tensors_in([result]))
    return result


@functools.cache
def _written(operation: Any) -> list[str]:
    return [found.name for found in operation._schema.arguments if found.alias_info and found.alias_info.is_write]


def _needs_values(operation: Any) -> bool:
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operation.tags)


def _is_worth_computing(operation: Any, args: Any, kwargs: Any, written: list[Any]) -> bool:
    forms = list(map(Form.of, written))
    _mapped(forms.append, _forms(operation, args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in operation.tags  # as new weights are
    return all(_is_small(form) and not (is_random and form.dtype.is_floating_point) for form in forms)


def _is_small(form: Form) -> bool:
    return form.shape.numel() <= (_MOST_FLOATS if form.dtype.is_floating_point else _MOST_INTEGERS)


_known_forms: dict[Any, Any] = {}


def _forms(operation: Any, args: Any, kwargs: Any) -> Any:
    """What torch's meta kernel says of the results. Many are slow, and every layer asks the same."""
    if operation._opname.endswith("_") and _written(operation):
        return None
    if operation is aten.index.Tensor:
        args = args[0], [column for index in args[1] for column in _positions(index)]
    key = operation, _key(args), _key(list(kwargs.items()))
    if key not in _known_forms:
        args, kwargs = _mapped(lambda tensor: Form.of(tensor).on_meta(), (args, _placed(kwargs, "meta")))
        try:
            _known_forms[key] = _mapped(Form.of, operation(*args, **kwargs))
        except (NotImplementedError, RuntimeError) as error:
            if not _needs_values(operation):
                raise
            raise FsdpCompatError(f"the size of {operation}'s result depends on values that fit lacks") from error
    return _known_forms[key]


def _positions(index: Any) -> tuple[Any, ...]:
    is_mask = index is not None and index.dtype == torch.bool and has_values(index)
    return tensors.readable(index).nonzero(as_tuple=True) if is_mask else (index,)


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, (list, tuple)) else (type(value), value)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (torch.Tensor, Form)):
        return change(value)
    if isinstance(value, dict):
        return {name: _mapped(change, item) for name, item in value.items()}
    return type(value)([_mapped(change, item) for item in value]) if isinstance(value, (list, tuple)) else value


def _placed(kwargs: dict[str, Any], device: Any) -> dict[str, Any]:
    return kwargs | {name: value for name, value in (("device", device), ("pin_memory", False)) if name in kwargs}


def _choices(operation: Any, args: Any, kwargs: Any) -> int:
    at = 2 if operation is aten.topk.default else 1
    dim = args[at] if len(args) > at else -1
    return args[0].shape[dim or 0] if args[0].dim() else 1


def _even_choice(choices: int, device: Any, form: Form) -> Any:
    """A router's scores have no values, so the tokens go to the experts in turn."""
    if form.dtype != torch.int64:
        return tensors.without_values(form, device)
    return tensors.with_values((torch.arange(form.shape.numel()) % choices).view(form.shape), device)


def _check_devices(operation: Any, inputs: list[Any]) -> None:
    """A GPU would refuse it too. Constants are let through, since torch may have dropped their index."""
    if any(tensor.device == HOST and tensor.dim() and not has_values(tensor) for tensor in inputs):
        raise FsdpCompatError(f"{operation} is given tensors of both the host and the GPU")


def _check_rows(table: Any, rows: Any) -> None:
    if rows.numel() and rows.max() >= len(table):
        raise IndexError(f"an embedding of {len(table)} rows is asked for row {rows.max()}")


def _note_copy(inputs: list[Any], outputs: list[Any]) -> None:
    targets = set(filter(None, map(block_of, outputs)))
    sources = [block for block in map(block_of, inputs) if block and block not in targets]
    for target in targets:
        target.sources += sources
        if any(source.use is Use.GRADIENTS for source in sources):
            target.used_as(Use.GRADIENTS)
