"""Takes FSDP out of one unit's forward pass, and puts whole, disposable weights in its place.

Nothing here moves FSDP's state on, so training resumes as it was, however the block ends.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.fsdp.states import state_of
from fsdp_compat.fsdp.units import inner

Places = list[tuple[Any, str]]  # the modules and names under which one parameter is registered
Weights = Iterable[tuple[Places, torch.Tensor]]


class Piece(NamedTuple):
    """A flat shard, padded to the same length on every rank of its group."""

    shard: torch.Tensor
    dtype: torch.dtype
    device: torch.device
    group: Any

    @property
    def whole_bytes(self) -> int:
        return self.shard.numel() * self.group.size() * self.dtype.itemsize

    def allocate(self) -> torch.Tensor:
        return torch.empty(self.shard.numel() * self.group.size(), dtype=self.dtype, device=self.device)

    def gather_into(self, whole: torch.Tensor) -> list[Any]:
        """Starts a collective that needs no other buffer, and returns what to wait for."""
        whole.view(self.group.size(), self.shard.numel())[self.group.rank()].copy_(self.shard)
        rows = whole.view(torch.uint8).view(self.group.size(), self.shard.numel() * self.dtype.itemsize)
        if whole.is_cpu:  # gloo's all-gather goes through a second copy of the result
            sources = [dist.get_global_rank(self.group, rank) for rank in range(len(rows))]
            return [dist.broadcast(rows[at], source, self.group, async_op=True) for at, source in enumerate(sources)]
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return [all_gather(rows.view(-1), rows[self.group.rank()], group=self.group, async_op=True)]


class Size(NamedTuple):
    whole: int  # the bytes that a unit holds once gathered
    passing: int  # what more it needs while gathering


def refuse_backward(*_: Any) -> None:
    raise FsdpCompatError(
        "This result was computed on a gathered copy of the weights (in generate, summon_full_params or "
        "fsdp_compat.gathered), so its gradients cannot reach the shards. Run the forward pass outside that block."
    )


def eager(hook: Callable[..., Any]) -> Callable[..., Any]:
    """The hook, kept out of compiled graphs as FSDP's own are."""

    def call(*args: Any) -> Any:
        return hook(*args)

    return torch._dynamo.disable(call) if "torch._dynamo" in sys.modules else call


class UnitCopy:
    device: torch.device
    input_dtype: torch.dtype | None  # what FSDP casts a root's inputs to
    shard_groups: list[Any]  # the process groups over which it must gather; none if it is whole already
    replica_groups: list[Any]
    stays: bool  # once gathered, keep it to the end of the block
    entangled = False  # also split by tensor or expert parallelism, so its forward has collectives of its own
    has_own_parts = False  # it may hold weights that are this rank's alone, and that other ranks send it work for
    keeps_edits = False  # the weights are no copy after all, but the shard itself or what the user has summoned
    trains: bool
    on_gathered: Callable[[contextlib.ExitStack], None] | None = None  # the stack is closed when the copy is released

    def __init__(self, unit: Any) -> None:
        self.state = state_of(unit)
        self.modules = [inner(unit)]
        self.weights: list[torch.Tensor] = []
        self._buffers: list[torch.Tensor] = []
        self._held: contextlib.ExitStack | None = None

    def start(self) -> None:
        """What FSDP does ahead of a forward pass, if it may run out of memory. Holds no collective."""

    def step_in(self, stack: contextlib.ExitStack) -> None:
        """Until the stack closes, FSDP sees a unit with no parameters."""
        raise NotImplementedError

    def mute(self, stack: contextlib.ExitStack) -> bool:
        """After `step_in`, for a unit that stays gathered: skip FSDP's code around its calls. False if it must run."""
        raise NotImplementedError

    def pieces(self) -> list[Piece]:
        raise NotImplementedError

    def _weights(self, stack: contextlib.ExitStack) -> Weights:
        raise NotImplementedError

    @property
    def held(self) -> bool:
        return self._held is not None

    def bytes_needed(self) -> Size:
        return Size(sum(piece.whole_bytes for piece in self.pieces()), 0)

    def reserve(self) -> int:
        """Allocate ahead what can be, and say how many bytes that is."""
        self._buffers = [piece.allocate() for piece in self.pieces()]
        return sum(whole.nbytes for whole in self._buffers)

    def gather(self) -> None:
        with contextlib.ExitStack() as stack:
            tables: dict[Any, dict[str, Any]] = {}
            for places, tensor in self._weights(stack):
                weight = torch.nn.Parameter(tensor.detach(), tensor.requires_grad)
                if weight.requires_grad:
                    weight.register_hook(refuse_backward)
                self.weights.append(weight)
                for module, name in places:
                    tables.setdefault(module, {})[name] = weight
            for module, table in tables.items():
                shadows = {name: weight for name, weight in table.items() if name in vars(module)}  # FSDP1 sets both
                stack.enter_context(overriding(module, {"_parameters": {**module._parameters, **table}, **shadows}))
            if self.on_gathered:
                self.on_gathered(stack)
            self._held = stack.pop_all()

    def serve(self) -> None:
        """Join other ranks' gather of a unit that this one holds already."""
        self._filled_buffers()

    def release(self) -> None:
        held, self._held, self._buffers, self.weights = self._held, None, [], []
        if held:
            held.close()
            torch.clear_autocast_cache()  # it keeps each weight that it has cast

    def _filled_buffers(self) -> list[torch.Tensor]:
        if not self._buffers:
            self.reserve()
        pairs = zip(self.pieces(), self._buffers, strict=True)
        for work in [work for piece, whole in pairs if whole.numel() for work in piece.gather_into(whole)]:
            work.wait()
        return self._buffers
