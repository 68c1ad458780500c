"""Finds out whether an optimizer's update of one element depends on others, by running it on small made-up tensors."""

import copy
import enum
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from fsdp_compat.fsdp.optimizers import bare_step, settings_of, stand_in, take_settings
from fsdp_compat.fsdp.tensors import without_collectives

_KNOWN = ("torch.", "bitsandbytes.", "torchao.", "schedulefree.", "transformers.")
_BEYOND_ONE_ELEMENT = {"norm", "vector_norm", "mean", "sum", "dot", "std", "var", "mm", "matmul"}
_BEYOND_ONE_ELEMENT |= {"T", "mT", "t", "transpose", "linalg", "einsum", "amax", "dim", "ndim"}
_SIDES = (130, 132, 2, 2, 2, 2)  # some optimizers factor no matrix below 128 by 128


class Reach(enum.Enum):
    ELEMENT = enum.auto()  # or unknown, or it deals with shards itself
    PARAMETER = enum.auto()
    MODEL = enum.auto()


def is_library_class(optimizer: Any, *names: str) -> bool:
    return any(base.__name__ in names and base.__module__.startswith(_KNOWN) for base in type(optimizer).__mro__)


def limits_update_norm(optimizer: Any) -> bool:
    """As bitsandbytes' LAMB and LARS do."""
    return is_library_class(optimizer, "Optimizer8bit") and optimizer.args.max_unorm > 0


def may_reach_further(optimizer: Any) -> bool:
    """From its class alone. The probe runs the user's own code, so it is kept for code that names such an operation."""
    own = [base for base in type(optimizer).__mro__[:-1] if not base.__module__.startswith(_KNOWN)]
    functions = [function for base in own for function in vars(base).values()]
    return is_library_class(optimizer, "Adafactor", "Muon", "Optimizer8bit") or not _BEYOND_ONE_ELEMENT.isdisjoint(
        name.removeprefix("_foreach_") for name in _names_in(functions, set())
    )


def reach_of(optimizer: Any, dimensions: dict[Any, int], device: Any) -> Reach:
    """`dimensions` has the number that each parameter has on one process. The answer is the same on every rank."""
    if is_library_class(optimizer, "Adafactor", "Muon") or limits_update_norm(optimizer):
        return Reach.PARAMETER
    # One that holds a model or another optimizer would step the real weights.
    if is_library_class(optimizer, "Optimizer8bit") or not may_reach_further(optimizer):
        return Reach.ELEMENT
    if not _is_plain(settings_of(optimizer)):
        return Reach.ELEMENT
    examples: dict[Any, int] = {}
    for group in optimizer.param_groups:
        examples |= {p: count for count, p in {dimensions[p]: p for p in group["params"] if p in dimensions}.items()}

    def update(way: Callable[[Any, list[Any]], None], seed: int = 0, pieces: int = 0) -> Any:
        return _update(optimizer, examples, device, way, seed, pieces)

    if (whole := update(_together)) is None or not _agree(whole, update(_together, seed=1)):
        return Reach.ELEMENT
    if _agree(whole, update(_together, pieces=2)):
        return Reach.ELEMENT
    return Reach.PARAMETER if _agree(whole, update(_one_by_one)) else Reach.MODEL


def _names_in(functions: list[Any], seen: set[CodeType]) -> Iterator[str]:
    """Those of these functions, and of the functions of their own modules that they call."""
    for found in functions:
        function = getattr(found, "__func__", found) if isinstance(found, staticmethod | classmethod) else found
        if not isinstance(function, FunctionType) or not isinstance(function := inspect.unwrap(function), FunctionType):
            continue
        codes = [function.__code__]
        while codes:
            if (code := codes.pop()) not in seen:
                seen.add(code)
                codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
                yield from code.co_names
                called = [function.__globals__.get(name) for name in code.co_names]
                own = [one for one in called if not (getattr(one, "__module__", None) or "").startswith(_KNOWN)]
                yield from _names_in(own, seen)


def _is_plain(value: Any) -> bool:
    import torch

    if isinstance(value, dict | SimpleNamespace):
        return _is_plain([*(value if isinstance(value, dict) else vars(value)).items()])
    if isinstance(value, list | tuple | set):
        return all(map(_is_plain, value))
    is_number = type(value) is torch.Tensor and value.numel() == 1
    return is_number or value is None or isinstance(value, int | float | str | enum.Enum | torch.dtype | FunctionType)


def _update(optimizer: Any, examples: dict[Any, int], device: Any, way: Any, seed: int, pieces: int) -> Any:
    """What three steps add to the examples, whole or cut into flat pieces. None if the optimizer cannot take them."""
    import torch

    draws = torch.Generator("cpu").manual_seed(0)

    def drawn(scale: float) -> list[Any]:
        shapes = [_SIDES[:count] for count in examples.values()]
        wholes = [scale * torch.randn(shape, generator=draws, device="cpu").exp().log1p() - scale for shape in shapes]
        return [[part.clone().to(device) for part in _cut(whole, pieces)] for whole in wholes]

    tensors = {real: list(map(torch.nn.Parameter, parts)) for real, parts in zip(examples, drawn(0.1), strict=True)}
    made_up = [tensor for parts in tensors.values() for tensor in parts]
    start = torch.cat([tensor.detach().flatten() for tensor in made_up])
    trial = stand_in(optimizer, {})
    try:
        vars(trial).update(copy.deepcopy(settings_of(optimizer)), param_groups=copy.deepcopy(trial.param_groups))
        trial.state.clear()
        for group, real in zip(trial.param_groups, optimizer.param_groups, strict=True):
            group["params"] = [tensor for p in real["params"] for tensor in tensors.get(p, ())]
            if group.get("lr") is not None and group["lr"] < 1e-2:  # a warm-up starts at zero
                group["lr"] += 1e-2
        for parameter, parts in tensors.items():
            for tensor in parts:
                vars(tensor).update(vars(parameter))  # it may look for FSDP's mark, or for its own
                choices = optimizer.state.get(parameter, {}).items()
                trial.state[tensor] = {key: value for key, value in choices if isinstance(value, bool | str)}
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"), without_collectives():
            torch.default_generator.manual_seed(seed)
            for _ in range(seed):
                torch.rand(1, device=device)
            for scale in (1.0, 10.0, 0.1):
                for tensor, gradient in zip(made_up, [part for parts in drawn(scale) for part in parts], strict=True):
                    tensor.grad = gradient
                way(trial, made_up)
    except Exception:  # the same on every rank, since nothing here depends on the rank
        return None
    return torch.cat([tensor.detach().flatten() for tensor in made_up]) - start


def _cut(whole: Any, pieces: int) -> list[Any]:
    return [part for part in whole.flatten().tensor_split([whole.numel() // 3]) if part.numel()] if pieces else [whole]


def _together(trial: Any, tensors: list[Any]) -> None:
    bare_step(trial)


def _one_by_one(trial: Any, tensors: list[Any]) -> None:
    bare_step(stand_in(trial, {}))
    for tensor in tensors:
        alone = stand_in(trial, {tensor: tensor})
        alone.state[tensor] = trial.state[tensor]
        bare_step(alone)
        trial.state[tensor] = alone.state[tensor]
    take_settings(trial, alone)


def _agree(first: Any, second: Any) -> bool:
    return second is not None and bool((first - second).norm() <= 1e-4 * first.norm())
