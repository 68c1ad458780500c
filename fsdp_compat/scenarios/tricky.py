"""Plain nn.Modules that use their weights in the ways that trip a wrap, and a check of training on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, reference, toys

WIDTH, BLOCKS, ROWS = 32, 3, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.down(self.up(self.norm(hidden)).tanh())


class Fused(Block):
    """Hands a child's weight straight to a kernel, as Mamba's fused path does."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + F.linear(self.up(self.norm(hidden)).tanh(), self.down.weight, self.down.bias)


class TwoDtypes(Fused):
    """Keeps one parameter of its own in higher precision, as Mamba does."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return super().forward(hidden) * self.gain.float()


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(WIDTH), TwoDtypes()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.mixer(self.norm(hidden))


class Scaled(Block):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return super().forward(hidden) * self.scale


class Buffered(Block):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("table", torch.randn(WIDTH), persistent=False)
        self.register_buffer("switch", torch.tensor(True))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return super().forward(hidden + self.shift * self.switch) + self.table


class Net(nn.Module):
    def __init__(self, block: Callable[[], nn.Module] = Block) -> None:
        super().__init__()
        self.embedding = nn.Embedding(toys.VOCAB, WIDTH)
        self.layers = nn.ModuleList(block() for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, toys.VOCAB, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.2)

    def body(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.head(self.body(self.embedding(input_ids)))
        return {"loss": F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())}


class ClassTesting(Net):
    """Tells its layers apart with `isinstance`, as Jamba does."""

    def body(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden = layer(hidden / 2 if isinstance(layer, Block) else hidden)
        return hidden


class Bypassing(Net):
    """Calls the parts of its first block and never the block, as OPT does with its base model."""

    def body(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = self.layers[0].down(self.layers[0].up(self.layers[0].norm(hidden)))
        for layer in self.layers[1:]:
            hidden = layer(hidden)
        return hidden


def build(name: str) -> Any:
    """The same model on every rank."""
    torch.manual_seed(0)
    blocks = {"fused": Fused, "two-dtypes": Layer, "scalar": Scaled, "buffers": Buffered}
    model = {"class-test": ClassTesting, "bypass": Bypassing}.get(name, Net)(blocks.get(name, Block))
    if name == "tied-head":
        model.head.weight = model.embedding.weight
    elif name == "tied-blocks":
        for layer in model.layers:
            layer.up.weight = model.layers[0].up.weight
    elif name == "shared-module":
        model.layers[2].up = model.layers[0].up
    return model


def batch() -> toys.Batch:
    return toys.lm_batch(ROWS)


def train(model: Any, optimizer: Any = None, steps: int = 2) -> None:
    optimizer = optimizer or torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for _ in range(steps):
        loss, scaler = model(**toys.mine(batch()))["loss"], getattr(optimizer, "scaler", None)  # accelerate's has one
        (scaler.scale(loss) if scaler else loss).backward()
        optimizer.step()
        optimizer.zero_grad()


def expect_sharded_and_right(model: Any, want: Any, blocks: int = BLOCKS) -> str:
    count = len(units.units(model))
    rig.expect(count > blocks, f"{count} units for {blocks} blocks")
    return f"{count} units; {reference.expect_weights(model, want)}"


def train_with_plugin(fsdp: int, **settings: Any) -> str:
    """Train the tied model through a plugin that is built in code, with no launcher's settings."""
    from accelerate import FullyShardedDataParallelPlugin

    rig.start()
    model = build("tied-head")
    want = reference.sgd(model, batch(), steps=2)
    settings |= {"fsdp_version": 2} if fsdp == 2 else {"use_orig_params": True}
    _, model, optimizer = jobs.prepare(model, fsdp_plugin=FullyShardedDataParallelPlugin(**settings))
    train(model, optimizer)
    return expect_sharded_and_right(model, want)
