"""Follows a script through its model calls, backward passes and steps, and records each. Adds no collective."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import pkgutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.fsdp import units
from fsdp_compat.fsdp.targets import LOADER_ITERATOR
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.weights.index import Layout, Weight
from fsdp_compat.fsdp.weights.parts import Part, part_of
from fsdp_compat.rig.callers import is_called_by_script, script_line
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.rank.blank_memory import is_blank
from fsdp_compat.tools.verify.rank.loops import progress
from fsdp_compat.tools.verify.records import Point, Record, Writer
from fsdp_compat.tools.verify.sketches import sketch

_OUTPUTS_A_STEP, _TENSORS_A_CALL = 8, 3
# After the steps that were asked for, loops take their last round, and a script that does not end is stopped.
_STEPS_FOR_LAST_ROUNDS, _MOST_LATE_STEPS, _MOST_LATE_CALLS = 3, 6, 1000


class Enough(BaseException):
    """Stops a script that does not come to its end."""


class Watcher:
    """Subclasses say what a sharded and an unsharded run do at `begin_call`, `reduce` and `sum_over_ranks`."""

    def __init__(self, plan: Plan, writer: Writer) -> None:
        self.plan, self.writer = plan, writer
        self.leader = Record(plan.follows, rig.world())
        self._before_resuming = Record(plan.resumes, rig.world()).of_rank(rig.rank(), "random turns")
        self.steps = self.skips_until = 0  # before that step, optimizers do nothing
        self.has_ended = self.is_generating = False
        self.wrapped: list[Any] = []  # the modules that were given to FSDP
        self.models: list[Any] = []
        self.before_step: list[Callable[[], None]] = []  # called ahead of each step's first forward pass
        self._counts: collections.Counter[Any] = collections.Counter()
        self._depth = self._backward_depth = 0
        self._stepped: list[Any] | None = []  # the optimizers of this step; None until the first of them
        self._dtypes: set[Any] = set()
        intercept(torch.nn.Module, "__call__", self._call)
        intercept(torch.autograd, "backward", self._backward)
        intercept(torch.optim.Optimizer, "__init__", self._make_optimizer)
        intercept(torch.optim.Optimizer, "profile_hook_step", self._watch_step)
        intercept(dist, "all_reduce", self._all_reduce)
        intercept(pkgutil.resolve_name(LOADER_ITERATOR), "__next__", _next_batch)

    def meet(self, moment: tuple[str, int]) -> None:
        """A moment at which the runs must have the same random state."""
        own = torch.get_rng_state(), torch.cuda.get_rng_state() if rig.has_gpu() else None
        mark = zlib.crc32(own[0].numpy())
        if self.plan.resumes:  # the checkpoint must bring the state, which then takes the turns that it took before
            states = self._before_resuming.get(mark) if moment[0] == "call" else None
        else:
            states = self.leader.of_rank(rig.rank(), "random").get(moment)
        if states:
            self.writer.write("random turns", {mark: states})
            torch.set_rng_state(states[0])
            if rig.has_gpu():
                torch.cuda.set_rng_state(states[1])
        if self.plan.is_sharded:
            self.writer.write("random", {moment: states or own})

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def begin_call(self, number: int, module: Any) -> None:
        """The script calls a module, which may be a model that is new."""
        raise NotImplementedError

    def begin_backward(self, step: int) -> None:
        """Before the first backward pass of a step."""

    def reduce(self, parameters: list[Any] | None) -> None:
        """Before these parameters are stepped, or with None after a backward pass."""

    def sum_over_ranks(self, key: tuple[str, int], tensor: Any) -> bool:
        """Should the script's own all-reduce take place?"""
        raise NotImplementedError

    def count(self, *key: Any) -> int:
        self._counts[key] += 1
        return self._counts[key]

    def root_of(self, module: Any) -> Any:
        """The outermost wrapped module around this one, or this one."""
        around = [unit for unit in self.wrapped if any(inside is units.bare(module) for inside in unit.modules())]
        return max([module, *around], key=lambda found: sum(1 for _ in found.modules()))

    def weights(self, model: Any) -> dict[str, Weight]:
        number = self.models.index(model) + 1
        return {f"{f'model {number}: ' * (number > 1)}{min(w.names)}": w for w in Layout(model).weights}

    def record_start(self, model: Any) -> None:
        weights = self.weights(model)
        self.measure(0, "weight", {name: weight.part() for name, weight in weights.items()})
        buffers = {f"{units.plain_name(name)} on rank {rig.rank()}": value for name, value in model.named_buffers()}
        tensors = {name: weight.part().local for name, weight in weights.items()} | dict(model.named_buffers())
        self.writer.write("blank", {units.plain_name(name): None for name, t in tensors.items() if is_blank(t)})
        self.measure(0, "buffer", {name: Part(value) for name, value in buffers.items() if not is_dtensor(value)})

    def measure(self, step: int, kind: str, parts: Mapping[str, Part | None]) -> None:
        entries = {Point(step, kind, name): sketch(part) for name, part in parts.items() if part is not None}
        self.writer.write("measures", entries)
        self.writer.write("lines", {(step, kind): script_line()})

    def _call(self, original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_outermost = not self._depth and not self._backward_depth and not self.is_generating
        if is_outermost:
            self.enter(module, (args, kwargs))
        with self.unwatched():
            output = original(module, *args, **kwargs)
        if torch.is_tensor(output) and output.dtype not in self._dtypes:
            self._dtypes.add(output.dtype)
            self.writer.write("dtypes", {output.dtype: None})
        if is_outermost and not torch.is_grad_enabled():
            self._record_output(module, output, kwargs.get("num_items_in_batch") is not None)
        return output

    def enter(self, module: Any, inputs: Any) -> None:
        if next(module.parameters(), None) is None:
            return
        progress.late_calls += self.steps >= self.plan.steps
        if progress.late_calls > _MOST_LATE_CALLS:
            self._stop()
        if torch.is_grad_enabled() and module.training and self.count("passes", self.steps) == 1:
            if self.steps > self.skips_until:
                for model in self.models:
                    self.measure(self.steps, "edited", {name: w.part() for name, w in self.weights(model).items()})
            for hook in self.before_step:
                hook()
            # A subclass may notice a read, and a scalar is no data but Trainer's count of it.
            plain = (tensor for tensor in tensors_in(inputs) if type(tensor) is torch.Tensor and tensor.ndim)
            given = itertools.islice(plain, _TENSORS_A_CALL)
            named = {f"input {at} on rank {rig.rank()}": Part(tensor) for at, tensor in enumerate(given, 1)}
            self.measure(self.steps + 1, "batch", named)
        number = self.count("calls")
        self.writer.write("calls", {number: script_line()})
        self.begin_call(number, module)
        self.meet(("call", number))

    def _stop(self) -> None:
        self.writer.write("facts", {"stopped": script_line()})
        raise Enough

    def _record_output(self, module: Any, output: Any, is_counted: bool) -> None:
        """A loss that is divided by Trainer's count is left out, since one run may divide the count first."""
        if (number := self.count("outputs", self.steps)) <= _OUTPUTS_A_STEP:
            found = itertools.islice(filter(torch.is_floating_point, tensors_in(output)), _TENSORS_A_CALL)
            call = f"call {number} of {units.class_name(module)} on rank {rig.rank()} at {script_line()}"
            named = {f"output {at} of {call}": Part(t) for at, t in enumerate(found, 1) if t.ndim or not is_counted}
            self.measure(self.steps, "output", named)

    def _backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._backward_depth:  # reentrant checkpointing, or torch's second look at a call
            return original(tensors, *args, **kwargs)
        if self.steps >= (self.plan.stops_after or self.plan.steps + _MOST_LATE_STEPS):
            self._stop()
        progress.backward_passes, progress.has_done_enough = progress.backward_passes + 1, False
        step, self._stepped = self.steps + 1, None
        name = f"pass {self.count('backward', step)} on rank {rig.rank()}"
        self.measure(step, "loss", {name: next(map(part_of, tensors_in(tensors)), None)})
        if self._counts["backward", step] == 1:
            self.begin_backward(step)
        self._backward_depth += 1
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._backward_depth -= 1
        self.reduce(None)
        if self._counts["backward", step] >= self._counts["backward", step - 1]:  # the step's last pass, probably
            weights = {name: weight for model in self.models for name, weight in self.weights(model).items()}
            self.measure(step, "backward", {name: w.gradient() for name, w in weights.items() if w.trainable})

    def _make_optimizer(self, original: Original, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if self.count("optimizers") == 1:
            self.meet(("optimizer", 1))

    def _watch_step(self, original: Original, step: Original) -> Original:
        hooked = original(step)
        return functools.wraps(hooked)(lambda *args, **kwargs: self._step(hooked, *args, **kwargs))

    def _step(self, original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.reduce(parameters)
        is_skipped = self.steps + (self._stepped is None) <= self.skips_until and self._is_new_step(optimizer)
        result = None if is_skipped else original(optimizer, *args, **kwargs)
        if self._is_new_step(optimizer):
            self.steps += self._stepped is None
            self._stepped = [*(self._stepped or ()), optimizer]
            self._record_step(set(map(id, parameters)))
        return result

    def _is_new_step(self, optimizer: Any) -> bool:
        """Not so a step that only makes the optimizer's state for a checkpoint."""
        return self._stepped is None or (bool(self._stepped) and optimizer not in self._stepped)

    def _record_step(self, stepped: set[int]) -> None:
        progress.steps, progress.has_done_enough = self.steps, self.steps >= self.plan.steps
        progress.may_do_more = self.steps < self.plan.steps + _STEPS_FOR_LAST_ROUNDS
        self.writer.write("facts", {"steps": self.steps})
        self.writer.write("lines", {(self.steps, "gradient"): script_line()})
        for model in self.models:
            weights = self.weights(model)
            held = {name: weight for name, weight in weights.items() if id(weight.tensor) in stepped}
            if held:  # a teacher's weights may be trainable too
                self.writer.write("trainable", {name: None for name, weight in weights.items() if weight.trainable})
                self.measure(self.steps, "gradient", {name: w.gradient() for name, w in held.items() if w.trainable})
                shown = held if self._backward_depth else weights  # other steps may be still to come
                self.measure(self.steps, "weight", {name: weight.part() for name, weight in shown.items()})

    def _all_reduce(self, original: Original, tensor: Any, op: Any = dist.ReduceOp.SUM, *a: Any, **k: Any) -> Any:
        is_sum = op == dist.ReduceOp.SUM and not a and not any(k.values()) and not is_dtensor(tensor)
        if is_sum and is_called_by_script() and not self._is_gradient(tensor):
            line = script_line()
            if not self.sum_over_ranks((line, self.count("sums", line)), tensor):
                return None
        return original(tensor, op, *a, **k)

    def _is_gradient(self, tensor: Any) -> bool:
        gradients = (p.grad for model in self.models for p in model.parameters() if p.is_leaf and p.grad is not None)
        return any(not is_dtensor(gradient) and gradient.data_ptr() == tensor.data_ptr() for gradient in gradients)


def _next_batch(original: Original, batches: Any) -> Any:
    """A library's evaluation ends when its loader does."""
    if progress.ends_evaluation(vars(batches).setdefault("_verify_start", dataclasses.replace(progress))):
        raise StopIteration
    return original(batches)


def tensors_in(value: Any) -> Iterator[Any]:
    if torch.is_tensor(value):
        yield from () if is_dtensor(value) else (value,)
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
