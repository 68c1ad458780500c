"""A gradient may enter a unit through any container, a view that was changed in place, or a hooked feature."""

import collections
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from fsdp_compat.scenarios import habits, toys
from fsdp_compat.scenarios.case import BF16, FSDP2, READS_SHARD, Case


class Fields(dict[str, Any]):
    @property
    def value(self) -> Any:
        return self["value"]


class Entries(collections.UserDict[str, Any]):
    value = Fields.value


CONTAINERS: dict[str, Any] = {"subclass": Fields, "mapping": Entries, "object": SimpleNamespace}


class Mixer(nn.Module):
    def __init__(self, habit: str) -> None:
        super().__init__()
        self.habit, self.up, self.down = habit, nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, hidden: torch.Tensor) -> Any:
        update = self.down(self.up(hidden.flatten(0, 1)).tanh()).view_as(hidden)
        return CONTAINERS[self.habit](value=update) if self.habit in CONTAINERS else update


class OutputNet(nn.Module):
    def __init__(self, habit: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.habit, self.embedding = habit, nn.Embedding(toys.VOCAB, 16)
        self.blocks = nn.ModuleList(Mixer(habit) for _ in range(3))

    def forward(self, input_ids: torch.Tensor) -> Any:
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            update = block(hidden)
            hidden = update.add_(hidden) if self.habit == "in-place" else getattr(update, "value", update) + hidden
        return CONTAINERS.get(self.habit, dict)(value=hidden.square().mean())


def in_container(model: Any, rows: toys.Batch, number: int) -> None:
    output = model(rows["input_ids"])
    (output.value if model.habit in CONTAINERS else output["value"]).backward()


def from_feature(model: Any, rows: toys.Batch, number: int) -> None:
    features: list[Any] = []
    with model.blocks[1].down.register_forward_hook(lambda module, inputs, output: features.append(output)):
        model(rows["input_ids"])
    features[0].square().mean().backward()


def train(fsdp: int, habit: str, *flags: str) -> str:
    habits.start(fsdp, flags)
    return habits.expect_as_alone(
        fsdp, OutputNet(habit), from_feature if habit == "hook" else in_container, flags, Mixer
    )


FAILS, MAIN = f"{READS_SHARD}|to be in states|'dict' and 'Tensor'|wrong: .*weights", ("latest", "v4.57")
CASES = [
    Case(train, (1, "in-place"), fails_with=FAILS, proven_on=(*MAIN, "oldest")),
    Case(train, (1, "hook", "bf16"), fails_with=FAILS, proven_on=MAIN, needs=BF16),
    *(Case(train, (1, kind, "flat"), fails_with=FAILS, proven_on=("latest",)) for kind in CONTAINERS),
    *(Case(train, (2, kind), fails_with=FAILS, proven_on=MAIN, needs=FSDP2) for kind in ("in-place", "hook", "object")),
]
