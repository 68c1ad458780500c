"""Keeps parameters that FSDP does not shard equal on all the ranks that share the model."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fsdp_compat.engine.library_types import Device, DType
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.fsdp.tensors import when_backward_ends
from fsdp_compat.ranks.meetings import agree
from fsdp_compat.ranks.rendezvous import wait_for_all_ranks


class Replicated:
    def __init__(self, slots: list[tuple[nn.Module, str]], groups: list[Any], device: Device) -> None:
        self.slots, self.groups, self.device = slots, groups, device
        self.ranks = math.prod(map(dist.get_world_size, self.groups))
        self._held = {(module, name): module._parameters[name] for module, name in slots}
        self.in_every_pass = False  # also in a backward pass in which FSDP reduces nothing
        self.is_in_model = False  # the model's backward pass is running, as it is on every rank

    def parameters(self) -> list[nn.Parameter]:
        """Pruning or a parametrization moves one to another name."""
        self._held.update({slot: slot[0]._parameters[slot[1]] for slot in self.slots if slot[1] in slot[0]._parameters})
        return list(dict.fromkeys(self._held.values()))

    def broadcast(self) -> None:
        """A sharded weight has one value even if the ranks drew different ones. So must these."""
        for parameter in self.parameters():
            sent = parameter.data.to(self.device).contiguous()
            for group in self.groups:
                dist.broadcast(sent, dist.get_global_rank(group, 0), group=group)
            parameter.data.copy_(sent)

    def after_backward(self, reduces: bool) -> None:
        self.is_in_model = False
        if reduces or self.in_every_pass:
            self.average_gradients()

    def close(self) -> None:
        """Take any hooks off the parameters."""

    @torch.no_grad()
    def average_gradients(self) -> None:
        """Averaging again changes nothing, so this is right after every backward of an accumulated step."""
        by_dtype: dict[Any, list[nn.Parameter]] = {}
        for parameter in self._maybe_used():
            by_dtype.setdefault(torch.promote_types(parameter.dtype, torch.float32), []).append(parameter)
        for dtype, trained in by_dtype.items():
            self._average(trained, dtype)

    def _maybe_used(self) -> list[nn.Parameter]:
        """A large part, such as a guide model, may never get a gradient. A meeting then saves sending its zeros."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        used = [parameter.grad is not None for parameter in trained]
        is_large = sum(parameter.numel() for parameter in trained) > 1024
        if is_large and agree(Peers(tuple(self.groups), self.device), "unsharded", used):
            return list(itertools.compress(trained, used))
        return trained

    def _average(self, trained: list[nn.Parameter], dtype: DType) -> None:
        sizes = [parameter.numel() for parameter in trained]
        table = torch.zeros(sum(sizes) + 2 * len(trained), dtype=dtype, device=self.device)
        *gradients, users = table.split([*sizes, 2 * len(trained)])
        rows = list(zip(trained, gradients, users.view(-1, 2), strict=True))  # each has a dense and a sparse count
        for parameter, gradient, used in rows:
            if parameter.grad is not None:
                gradient.copy_(parameter.grad.to_dense().flatten())
                used[int(parameter.grad.is_sparse)].fill_(1)
        for group in self.groups:
            dist.all_reduce(table, group=group)
        table /= self.ranks
        for parameter, gradient, used in rows:
            mean = gradient.view(parameter.shape)
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.copy_(mean)
                continue
            as_dense, as_sparse = used.tolist()  # waits for the device, but only on a rank with no dense gradient
            if as_dense or as_sparse:
                mean = torch.empty_like(parameter).copy_(mean)
                parameter.grad = mean if as_dense else mean.to_sparse(1)


class Averaged(Replicated):
    """They start equal, and are also averaged after a backward pass that reaches only them."""

    def __init__(self, slots: list[tuple[nn.Module, str]], groups: list[Any], device: Device) -> None:
        super().__init__(slots, groups, device)
        self.broadcast()
        self._is_due = False
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._accumulated) for parameter in trained]

    def after_backward(self, reduces: bool) -> None:
        self._is_due = False
        super().after_backward(reduces)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _accumulated(self, _: Any) -> None:
        self._is_due = True
        when_backward_ends(self._after_own_backward)

    def _after_own_backward(self) -> None:
        if self._is_due and not self.is_in_model:
            for group in self.groups:
                wait_for_all_ranks("A backward pass of unsharded parameters alone", "Run it on all ranks.", group)
            self.after_backward(reduces=True)


def is_sparse(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
