"""The unsharded run. It takes from the sharded one what is a matter of chance, and nothing that could be a fault."""

from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.rank.leading import buffers_file, start_file
from fsdp_compat.tools.verify.rank.replicas import FsdpAsReplicas
from fsdp_compat.tools.verify.rank.watcher import Watcher
from fsdp_compat.tools.verify.rank.wrappers import HiddenWrappers
from fsdp_compat.tools.verify.records import Point, Writer
from fsdp_compat.tools.verify.rounding import rounding_in

_STANDARD_ERRORS = 6


class Follower(Watcher):
    def __init__(self, plan: Plan, writer: Writer) -> None:
        super().__init__(plan, writer)
        self._replicas = FsdpAsReplicas(self.wrapped, writer)
        if not plan.keeps_wrappers:
            HiddenWrappers(writer)
        self.rounding = rounding_in(self.leader)

    def begin_call(self, number: int, module: Any) -> None:
        if number not in self.leader.of_rank(rig.rank(), "seeds"):
            return
        self.models.append(model := self.root_of(module))
        weights, theirs = self.weights(model), self.leader.of_rank(rig.rank(), "measures")
        for name, weight in weights.items():  # accelerate keeps FSDP's weights in fp32, and DDP's as they were loaded
            stored = theirs.get(Point(0, "weight", name))
            if stored and not weight.is_buffer and stored.dtype == torch.float32 and weight.tensor.is_floating_point():
                weight.tensor.data = weight.tensor.data.float()
        seeds = self.leader.of_ranks("seeds", number)
        if (len(set(seeds)) > 1 or seeds[0] is None) and not self.plan.resumes:
            self._take_random_start(number, {name: weight.tensor for name, weight in weights.items()})
            self._take_random_buffers(number, model)
        self.record_start(model)

    def begin_backward(self, step: int) -> None:
        if not self.plan.perturbed:
            for model in self.models:
                weights = self.weights(model)
                self.measure(step, "used", {name: w.part() for name, w in weights.items() if not w.is_buffer})

    @torch.no_grad()
    def _take_random_start(self, number: int, tensors: dict[str, Any]) -> None:
        """Where each rank drew its own weights, the sharded model is a mosaic of them, which is as good as any."""
        files = [start_file(self.plan.follows, number, rank) for rank in reversed(range(rig.world()))]
        shards = [torch.load(file, mmap=True, weights_only=False) for file in files if file.exists()]
        for name, tensor in tensors.items():
            theirs = torch.zeros(tensor.numel(), dtype=tensor.dtype, device="cpu")
            for _, first, values in {held[name][0]: held[name] for held in shards if name in held}.values():
                if first + len(values) <= len(theirs):
                    theirs[first : first + len(values)] += values
            if tensor.is_floating_point() and not tensor.is_meta and _are_drawn_alike(tensor.flatten().cpu(), theirs):
                tensor.copy_(theirs.view_as(tensor))
                self.writer.write("facts", {"random start": True})

    @torch.no_grad()
    def _take_random_buffers(self, number: int, model: Any) -> None:
        """Where each rank drew its own buffer, all get rank 0's, as under DDP."""
        files = [buffers_file(self.plan.follows, number, rank) for rank in (0, rig.rank())]
        if not all(file.exists() for file in files):
            return
        firsts, own = (torch.load(file, mmap=True, weights_only=False) for file in files)
        for name, buffer in model.named_buffers():
            first, drawn = firsts.get(units.plain_name(name)), own.get(units.plain_name(name))
            if first is None or drawn is None or not first.shape == drawn.shape == buffer.shape:
                continue
            if _are_drawn_alike(drawn.flatten(), first.flatten()):
                buffer.copy_(first)

    def reduce(self, parameters: list[Any] | None) -> None:
        self._replicas.average(self.models, parameters, in_backward=bool(self._backward_depth))

    def sum_over_ranks(self, key: tuple[str, int], tensor: Any) -> bool:
        """Terms that differ only when the model is sharded are the shards' parts, and here each is the whole sum."""
        if len(set(self.leader.of_ranks("sums", key))) < 2:
            return True
        extremes = tensor.detach().double().sum() * torch.tensor([1, -1], device=tensor.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        return bool(extremes.sum() != 0)


def _are_drawn_alike(ours: Any, theirs: Any) -> bool:
    if torch.equal(ours, theirs):
        return False
    if len(ours) < _STANDARD_ERRORS:  # too few to tell
        return bool(theirs.abs().max() <= 1 and ours.abs().max() <= 1 and ours.any() and theirs.any())
    (spread, mean), (their_spread, their_mean) = torch.std_mean(ours.double()), torch.std_mean(theirs.double())
    allowed = _STANDARD_ERRORS * max(spread, their_spread) * (2 / len(ours)) ** 0.5
    is_near = abs(mean - their_mean) <= allowed and abs(spread - their_spread) <= allowed
    return bool(is_near and spread > 0 and their_spread > 0)
