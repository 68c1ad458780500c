"""Counts a rank's collectives, their bytes and its host syncs, and the most bytes of weights that it holds gathered."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_flatten

from fsdp_compat.fsdp import states, units

_OF_GROUPS = ("allreduce", "allgather", "all_gather", "_allgather", "broadcast", "reduce", "_reduce", "gather")
_OF_GROUPS += ("alltoall", "all_to_all", "barrier", "scatter", "send", "recv")
_FUNCTIONAL = ("all_gather_into_tensor", "all_reduce", "reduce_scatter_tensor")


class Gauges:
    def __init__(self) -> None:
        self.collectives = self.traffic = self.gathered = 0
        self.steps: list[dict[str, int]] = []  # the totals at the end of each step
        self.units: set[Any] = set()  # those that have run
        self.is_on = True
        self._may_have_grown = False

    def start(self) -> None:
        for name in dir(dist.ProcessGroup):
            if name.startswith(_OF_GROUPS):
                setattr(dist.ProcessGroup, name, self._counting(name, getattr(dist.ProcessGroup, name)))
        for name in _FUNCTIONAL:  # DTensor's
            operator = getattr(torch.ops._c10d_functional, name)
            operator._op = self._counting(name, operator._op)
        torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        torch.nn.modules.module.register_module_forward_hook(lambda *_: self._sample())  # ahead of FSDP's own

    def totals(self) -> dict[str, int]:
        syncs = torch.sim.host_syncs() if hasattr(torch, "sim") else 0
        return {"collectives": self.collectives, "bytes": self.traffic, "host syncs": syncs}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.is_on = False
        yield
        self.is_on, self._may_have_grown = True, False

    def _before_forward(self, module: Any, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and units.is_unit(module) and module not in self.units:
            self.units.update(units.units(module))

    def _counting(self, name: str, collective: Any) -> Any:
        @functools.wraps(collective)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self._sample()
            self._may_have_grown = "gather" in name or "broadcast" in name
            result = collective(*args, **kwargs)
            sides = [[leaf for leaf in tree_flatten(side)[0] if torch.is_tensor(leaf)] for side in (*args, result)]
            self.traffic += self.is_on * max(sum(leaf.nbytes for leaf in side) for side in sides)
            self.collectives += self.is_on
            return result

        return counted

    def _sample(self) -> None:
        if torch.compiler.is_compiling() or not self._may_have_grown:
            return
        self._may_have_grown = False
        wholes = [whole for unit in self.units for whole in _wholes(unit)]
        storages = {whole.untyped_storage().data_ptr(): whole.untyped_storage().nbytes() for whole in wholes}
        self.gathered = max(self.gathered, self.is_on * sum(storages.values()))


def _wholes(unit: Any) -> list[Any]:
    state = states.state_of(unit)
    gathering = vars(state).get(states.GATHERING)
    copy = gathering.copy_of(unit) if gathering else None
    found = list(copy._buffers) if copy else []
    if units.is_fsdp2(unit):
        groups = copy.groups if copy else states.param_groups(state)
        return found + [whole for group in groups for param in group.fsdp_params for whole in param.all_gather_outputs]
    flat = getattr(copy.handle if copy else unit._handle, "flat_param", None)
    names = ("_full_param_padded", "_full_prec_full_param_padded")
    return found + [getattr(flat, name) for name in names if hasattr(flat, name)]
