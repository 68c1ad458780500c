"""Runs a copy of an optimizer on small made-up tensors. That leaves no trace in it, or in the random state."""

import contextlib
import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fsdp_compat.fsdp.optimizers import bare_step, held_by, settings_of, stand_in, take_settings
from fsdp_compat.fsdp.tensors import without_collectives

Cut = Callable[[Any], list[Any]]  # from a whole tensor to those that the optimizer gets in its place


@dataclass
class Rehearsal:
    optimizer: Any
    dimensions: dict[Any, int]  # the number that each parameter has on one process
    device: Any
    rows: int
    scales: tuple[float, ...]  # of the gradients, one for each step

    def update(
        self,
        cut: Cut = lambda whole: [whole],
        way: Callable[[Any], None] = bare_step,
        seed: int = 0,
        may_talk: bool = False,
    ) -> list[Any] | None:
        """What the steps add to each made-up tensor. None if the optimizer cannot take them."""
        import torch

        draws, shapes = torch.Generator("cpu").manual_seed(0), self._examples()

        def drawn(scale: float) -> list[list[Any]]:
            wholes = [torch.randn(shape, generator=draws, device="cpu").exp().log1p() - 1 for shape in shapes.values()]
            return [[part.clone() for part in cut(scale * whole.to(self.device))] for whole in wholes]

        tensors = {real: list(map(torch.nn.Parameter, parts)) for real, parts in zip(shapes, drawn(0.1), strict=True)}
        made_up = [tensor for parts in tensors.values() for tensor in parts]
        start = [tensor.detach().clone() for tensor in made_up]
        devices = [] if self.device.type == "cpu" else [self.device]
        try:
            trial = self._copy_with(tensors)
            with torch.random.fork_rng(devices, device_type=self.device.type if devices else "cuda"):
                torch.default_generator.manual_seed(seed)
                for _ in range(seed):
                    torch.rand(1, device=self.device)
                for scale in self.scales:
                    for tensor, gradient in zip(made_up, itertools.chain(*drawn(scale)), strict=True):
                        tensor.grad = gradient
                    with contextlib.nullcontext() if may_talk else without_collectives():
                        way(trial)
        except Exception:  # the same on every rank, since nothing here depends on the rank
            return None
        return [tensor.detach() - before for tensor, before in zip(made_up, start, strict=True)]

    def _examples(self) -> dict[Any, tuple[int, ...]]:
        """A shape for one parameter of each group and number of dimensions."""
        sides = self.rows, 132, 2, 2, 2, 2
        shapes: dict[Any, tuple[int, ...]] = {}
        for group in self.optimizer.param_groups:
            by_count = {self.dimensions[p]: p for p in group["params"] if p in self.dimensions}
            shapes |= {parameter: sides[:count] for count, parameter in by_count.items()}
        return shapes

    def _copy_with(self, tensors: dict[Any, list[Any]]) -> Any:
        optimizer, trial = self.optimizer, stand_in(self.optimizer, {})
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
        return trial


def one_by_one(trial: Any) -> None:
    bare_step(stand_in(trial, {}))
    for tensor in held_by(trial):
        alone = stand_in(trial, {tensor: tensor})
        alone.state[tensor] = trial.state[tensor]
        bare_step(alone)
        trial.state[tensor] = alone.state[tensor]
    take_settings(trial, alone)
