"""Watches one real step of an optimizer of unknown needs, and stops the job if it takes a shard's norm for the whole's.

The fact is this: the step has reduced a tensor to a number, and the ranks that share a parameter have put different
numbers into their parts of it. A norm that is only logged, or that is reduced over the ranks first, does not do that.
"""

import functools
import types
import zlib
from collections.abc import Callable
from typing import Any

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Optimizer, Tensor
from fsdp_compat.features.optimizers.kinds import DECLARATION, declared
from fsdp_compat.features.optimizers.pairing import weights_of
from fsdp_compat.features.optimizers.table import record_of
from fsdp_compat.fsdp import compiling
from fsdp_compat.fsdp.optimizers import around_closure
from fsdp_compat.fsdp.process_groups import Peers, fsdp1_peers
from fsdp_compat.fsdp.tensors import NORM_OF_EACH, is_compiling, is_dtensor, is_in_backward, local_part
from fsdp_compat.fsdp.weights.flat_parameters import is_summoned
from fsdp_compat.fsdp.weights.index import Weight
from fsdp_compat.ranks.votes import largest

_REDUCTIONS = {
    getattr(home, name)
    for home in (torch, torch.Tensor, torch.linalg)
    for name in ("norm", "vector_norm", NORM_OF_EACH, "sum", "mean", "std", "var", "dot")
    if hasattr(home, name)
}
_ABSENT = -(2**40)  # below every checksum and its negative


class Watch:
    """Stands in for the optimizer's `step` until `is_done`, which all ranks reach together.

    Hooks would not do, since they do not see a step end in an error.
    """

    def __init__(self, optimizer: Optimizer, when_declared: Callable[[Any], object]) -> None:
        self.optimizer, self.is_done, self._compiles_nothing = optimizer, False, False
        self._when_declared = when_declared
        self._earlier = earlier = vars(optimizer).get("step")  # a scheduler's, which counts the calls

        @functools.wraps(earlier or type(optimizer).step)
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            inner = earlier or functools.partial(type(optimizer).step, optimizer)
            if is_compiling() or self.is_done:
                return inner(*args, **kwargs)
            try:
                return self._run(inner, *args, **kwargs)
            finally:
                if self.is_done:
                    self._put_step_back()

        vars(optimizer)["step"] = self._step = types.MethodType(step, optimizer)
        record_of(optimizer).is_watched = True

    def cancel(self) -> None:
        record_of(self.optimizer).is_watched = False
        self.is_done = True
        self._put_step_back()

    def _put_step_back(self) -> None:
        """If a scheduler has wrapped ours since, that one stays inside it and passes each call on."""
        if vars(self.optimizer).get("step") is self._step:
            del vars(self.optimizer)["step"]
            if self._earlier:
                vars(self.optimizer)["step"] = self._earlier

    def _run(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if declared(self.optimizer) is not None:  # the instance has declared itself since it was made
            self.is_done = True
            self._when_declared(self.optimizer)
            return step(*args, **kwargs)
        if all(isinstance(group.get("lr"), int | float) and not group["lr"] for group in self.optimizer.param_groups):
            return step(*args, **kwargs)  # a warm-up's first step shows nothing
        weights = {} if is_in_backward() else weights_of(self.optimizer)
        shards = {p: held[0] for p, held in weights.items() if _is_split(held[0])}
        peers = _peers(next(iter(shards.values()))) if shards else None
        if not peers or not peers.can_talk() or not _is_alike_on_all_ranks(list(shards.values())):
            self.is_done = True
            return step(*args, **kwargs)
        shards = {p: weight for p, weight in shards.items() if _peers(weight) == peers}
        numbers, compiled = _Numbers(any(map(is_dtensor, shards))), compiling.count()
        # Compiled code would be compiled once more for the watch, so one step must first show that there is none.
        if is_blind := compiling.has_been_asked() and not self._compiles_nothing:
            result = step(*args, **kwargs)
        else:
            args, kwargs = around_closure(numbers.unwatched, args, kwargs)
            with numbers:
                result = step(*args, **kwargs)
        facts = [is_blind, compiling.count() != compiled, numbers.has_reduced, len(shards), -len(shards)]
        was_blind, has_compiled, has_reduced, most, fewest = largest(peers, facts)
        self._compiles_nothing, self.is_done = not has_compiled, bool(has_compiled or not was_blind)
        can_tell = has_reduced and not was_blind and not has_compiled and most == -fewest
        if can_tell and _differ(list(map(numbers.checksum, shards)), peers):
            name = type(self.optimizer).__name__
            raise FsdpCompatError(
                f"{name} has scaled each rank's part of a parameter by a norm or sum of that part alone, which is not "
                f"one process's update. If each update depends only on its own parameter, set `{DECLARATION} = True` "
                "on the class. If it clips by the global norm, turn that off and call clip_grad_norm_, or reduce the "
                f"norm over the ranks. If the parts are meant to be scaled apart, set `{DECLARATION} = False`."
            )
        return result


class _Numbers(torch.overrides.TorchFunctionMode):
    """Follows which numbers have gone into each tensor, element by element. It keeps no such tensor alive."""

    def __init__(self, of_dtensors: bool) -> None:
        super().__init__()
        self.of_dtensors = of_dtensors  # code that calls `to_local` knows that it has a part
        self.has_reduced = False
        self._found: dict[tuple[int, int], frozenset[Any]] = {}

    def __torch_function__(self, function: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if is_compiling() or isinstance(function, types.MethodWrapperType):  # such as reading `grad`
            return result
        self.has_reduced |= function in _REDUCTIONS
        operands = [*args, *(kwargs or {}).values()]
        outputs = args[0] if result is None and args else result  # an in-place call on lists returns nothing
        if not isinstance(outputs, list | tuple):
            self._follow(outputs, operands)
            return result
        for at, output in enumerate(outputs):
            lists = [isinstance(one, list | tuple) and len(one) == len(outputs) for one in operands]
            self._follow(output, [one[at] if is_list else one for one, is_list in zip(operands, lists, strict=True)])
        return result

    def unwatched(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.__exit__(None, None, None)
        try:
            return closure(*args, **kwargs)
        finally:
            self.__enter__()

    def checksum(self, parameter: Tensor) -> int | None:
        if not (key := self._key(parameter)) or not (numbers := self._found.get(key)):
            return None
        return zlib.crc32(repr(sorted({repr(float(number)) for number in numbers})).encode())

    def _follow(self, output: Any, operands: list[Any]) -> None:
        if key := self._key(output):
            alike = [self._found.get(other, ()) for one in operands if (other := self._key(one)) and other[1] == key[1]]
            numbers = [one for one in operands if isinstance(one, float)]
            scalars = [one for one in operands if _address(one) and one.numel() == 1]
            numbers += [one.detach().clone() for one in scalars if one.is_floating_point()]
            self._found[key] = frozenset(numbers).union(*alike)

    def _key(self, value: Any) -> tuple[int, int] | None:
        if not torch.is_tensor(value) or is_dtensor(value) != self.of_dtensors:
            return None
        local = local_part(value)
        return (address, local.numel()) if (address := _address(local)) and local.numel() > 1 else None


def _address(value: Any) -> int:
    try:
        return value.data_ptr() if type(value) in (torch.Tensor, torch.nn.Parameter) else 0
    except RuntimeError:  # sparse, or inside `vmap`
        return 0


def _is_split(weight: Weight) -> bool:
    if not (slot := weight.slot):
        return is_dtensor(weight.tensor)
    return slot.is_flattened and not is_summoned(slot.unit)


def _is_alike_on_all_ranks(weights: list[Weight]) -> bool:
    """A script may give a rank's optimizer only the slices that hold something there, or one optimizer to each."""
    if len(weights) < 2 or not all(weight.slot for weight in weights):
        return len(weights) > 1
    spans = [weight.slot.ranks for weight in weights if weight.slot]
    return max(span.start for span in spans) >= min(span.stop for span in spans)  # no rank holds a part of all


def _differ(checksums: list[int | None], peers: Peers) -> bool:
    """This is a collective. A rank that holds nothing of a parameter has no say in it."""
    most = largest(peers, [_ABSENT if value is None else sign * value for sign in (1, -1) for value in checksums])
    return any(high > -low for high, low in zip(most, most[len(checksums) :], strict=False))


def _peers(weight: Weight) -> Peers:
    if weight.slot:
        return fsdp1_peers(weight.slot.unit)
    mesh = weight.tensor.device_mesh
    return Peers(tuple(map(mesh.get_group, range(mesh.ndim))), torch.device(mesh.device_type))
