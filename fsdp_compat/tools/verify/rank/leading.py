"""The sharded run. It goes its own way, and leaves what the unsharded one needs in order to do the same."""

import contextlib
import weakref
from pathlib import Path
from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.engine import this_process
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.record import Harm, Kind, Patch
from fsdp_compat.fsdp import events, units
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.tools.explain import explain
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.rank.watcher import Watcher
from fsdp_compat.tools.verify.records import Writer


def start_file(folder: str, call: int, rank: int) -> Path:
    return Path(folder, f"start-{call}-rank{rank}.pt")


def buffers_file(folder: str, call: int, rank: int) -> Path:
    return Path(folder, f"buffers-{call}-rank{rank}.pt")


class Leader(Watcher):
    def __init__(self, plan: Plan, writer: Writer) -> None:
        super().__init__(plan, writer)
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._seeds: set[int] = set()
        self._unexplained: list[Any] = []
        self._began_on_meta = False
        torch.nn.modules.module.register_module_parameter_registration_hook(self._made_parameter)
        targets = events.unit_made(self._made_unit)
        this_process.registry.add_tool(
            Patch(id="verify", fixes="", symptom="", kind=Kind.STOP, harm=Harm.HANG, affects={}, targets=targets)
        )

    def begin_call(self, number: int, module: Any) -> None:
        if module not in self._seen:
            self._find_model(number, module)
        for model in self._unexplained[:]:
            with contextlib.suppress(FsdpCompatError):  # inside `generate` the shards are out of sight
                self.writer.write("sharding", {self.models.index(model): explain(model)})
                self._unexplained.remove(model)

    def _find_model(self, number: int, module: Any) -> None:
        root = self.root_of(module)
        self._seen.update([module, *root.modules()])
        if not units.units(root) or any(units.bare(model) is units.bare(root) for model in self.models):
            return
        self.models.append(root)
        self.record_start(root)
        self._unexplained.append(root)
        self.writer.write("seeds", {number: None if self._began_on_meta else frozenset(self._seeds)})
        shards = {}
        for name, weight in self.weights(root).items():
            part = weight.part()
            whole = part.padded().flatten().cpu() if not part.local.is_meta else torch.zeros(0)
            first, last = whole.nonzero()[[0, -1], 0].tolist() if whole.any() else (0, -1)
            shards[name] = part.place, first, whole[first : last + 1].clone()
        torch.save(shards, start_file(self.plan.folder, number, rig.rank()))
        saved = {name for weight in self.weights(root).values() for name in weight.names}
        buffers = {units.plain_name(name): buffer for name, buffer in root.named_buffers()}
        others = {name: buffer.cpu() for name, buffer in buffers.items() if name not in saved and _is_plain(buffer)}
        torch.save(others, buffers_file(self.plan.folder, number, rig.rank()))

    def sum_over_ranks(self, key: tuple[str, int], tensor: Any) -> bool:
        self.writer.write("sums", {key: tensor.double().sum().item()})
        return True

    def _made_parameter(self, module: Any, name: str, parameter: Any) -> None:
        if not self.wrapped and parameter is not None and not is_dtensor(parameter):
            self._seeds.add(torch.initial_seed())
            self._began_on_meta = parameter.is_meta

    def _made_unit(self, unit: Any) -> None:
        self.wrapped.append(unit)
        self._seen.clear()
        self.writer.write("facts", {"sharded": True})


def _is_plain(buffer: Any) -> bool:
    is_dense = type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
    return is_dense and buffer.is_floating_point() and buffer.itemsize > 1
