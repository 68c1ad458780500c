"""Keeps parameters that FSDP does not shard equal on all the ranks that share the model."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


class Replicated:
    def __init__(self, slots: list[tuple[nn.Module, str]], groups: list[Any], device: Any) -> None:
        self.slots, self.groups, self.device = slots, groups, device
        self.ranks = math.prod(map(dist.get_world_size, self.groups))
        self._is_sent = False

    def parameters(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(module._parameters[name] for module, name in self.slots))

    def broadcast(self) -> None:
        """A sharded weight has one value even if the ranks drew different ones. So must these. Only once."""
        for parameter in self.parameters() if not self._is_sent else ():
            sent = parameter.data.to(self.device)
            for group in self.groups:
                dist.broadcast(sent, dist.get_global_rank(group, 0), group=group)
            parameter.data.copy_(sent)
        self._is_sent = True

    @torch.no_grad()
    def average_gradients(self) -> None:
        """Averaging again changes nothing, so this is right after every backward of an accumulated step."""
        if not (trained := [parameter for parameter in self.parameters() if parameter.requires_grad]):
            return
        dtype = torch.float64 if any(parameter.dtype == torch.float64 for parameter in trained) else torch.float32
        sizes = [parameter.numel() for parameter in trained]
        table = torch.zeros(sum(sizes) + len(trained), dtype=dtype, device=self.device)
        *gradients, users = table.split([*sizes, len(trained)])
        for parameter, gradient, used in zip(trained, gradients, users, strict=True):
            if parameter.grad is not None:
                gradient.copy_(parameter.grad.flatten())
                used.fill_(1)
        for group in self.groups:
            dist.all_reduce(table, group=group)
        table /= self.ranks
        for parameter, gradient, used in zip(trained, gradients, users, strict=True):
            if parameter.grad is not None:
                parameter.grad.copy_(gradient.view(parameter.shape))
            elif used:  # waits for the device, but only on a rank that did not use the parameter
                parameter.grad = gradient.view(parameter.shape).to(parameter, copy=True)
