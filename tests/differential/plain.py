"""Plain models with habits that trip a wrap, and with names that invite a guess. `twins` runs this text again."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from fsdp_compat.scenarios.toys import VOCAB

WIDTH = 32
Output = dict[str, torch.Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states + self.down(self.up(self.norm(hidden_states)).tanh())


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.2)

    def body(self, hidden_states: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden_states = layer(hidden_states)
        return hidden_states

    def score(self, hidden_states: torch.Tensor, labels: torch.Tensor) -> Output:
        return {"loss": F.cross_entropy(self.head(hidden_states).flatten(0, -2).float(), labels.flatten())}

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> Output:
        return self.score(self.body(self.embedding(input_ids)), labels)


class Tied(Net):
    def __init__(self) -> None:
        super().__init__()
        self.head.weight = self.embedding.weight


class Looking(Net):
    """Looks at its blocks' parameters, and computes with none."""

    def body(self, hidden_states: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            weights = list(layer.parameters())
            is_here = any(weight.device == hidden_states.device for weight in weights)
            with torch.set_grad_enabled(torch.is_grad_enabled() and is_here):
                hidden_states = layer(hidden_states.to(weights[0].device))
        return hidden_states


class Penalized(Net):
    def body(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return super().body(hidden_states) * (1 + 1e-4 * sum(p.float().square().sum() for p in self.parameters()))


class Normalizing(Net):
    """Keeps a running mean, of a weight so that every rank has the same."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("running_mean", torch.zeros(WIDTH))

    def body(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self.training:
            self.running_mean.lerp_(self.gain.detach(), 0.0)
        return super().body(hidden_states * self.gain - self.running_mean)


class TwoTasks(Net):
    """All ranks use one of two heads in a step."""

    def __init__(self) -> None:
        super().__init__()
        self.tasks = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in "01"})

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, step: int = 0) -> Output:
        return self.score(self.tasks[str(step % 2)](self.body(self.embedding(input_ids))), labels)


class TwoTowers(Net):
    """All ranks run a second stack of blocks in every other step."""

    def __init__(self) -> None:
        super().__init__()
        self.tower = nn.Sequential(Block(), Block())

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, extra: Any = None) -> Output:
        hidden_states = self.embedding(input_ids)
        if extra is not None:
            hidden_states = hidden_states + self.tower(self.embedding(extra))
        return self.score(self.body(hidden_states), labels)


class Timed(Net):
    """Has a float input, a float buffer and a complex one."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("inv_freq", 0.9 ** torch.arange(WIDTH))
        self.register_buffer("freqs_cis", torch.polar(torch.ones(WIDTH), self.inv_freq), persistent=False)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, timestep: Any = None) -> Output:
        hidden_states = self.embedding(input_ids)
        wave = (timestep[:, None, None] * self.inv_freq).sin() * self.freqs_cis.real
        return self.score(self.body(hidden_states + wave.to(hidden_states.dtype)), labels)


class DenseExperts(Net):
    """Every expert runs in every pass."""

    def __init__(self) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList(Block() for _ in range(2))

    def body(self, hidden_states: torch.Tensor) -> torch.Tensor:
        shares, mixed = self.router(hidden_states).softmax(-1), torch.zeros_like(hidden_states)
        for number, expert in enumerate(self.experts):
            if shares[..., number].numel():
                mixed = mixed + shares[..., number, None].to(mixed.dtype) * expert(hidden_states)
        return super().body(mixed)


class DeadBranch(Net):
    """Reads its blocks' weights in a branch that never runs."""

    is_fused = False

    def body(self, hidden_states: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            if self.is_fused:
                hidden_states = F.linear(F.linear(hidden_states, layer.up.weight), layer.down.weight)
            else:
                hidden_states = layer(hidden_states)
        return hidden_states


class Counting(Net):
    """Makes its loss a share of Trainer's count of labels."""

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, **kwargs: Any) -> Output:
        loss, count = super().forward(input_ids, labels)["loss"], kwargs.get("num_items_in_batch")
        return {"loss": loss if count is None else loss * labels.ne(-100).sum() / count}


MODELS = {
    "plain": Net,
    "tied-plain": Tied,
    "looking": Looking,
    "penalized": Penalized,
    "normalizing": Normalizing,
    "two-tasks": TwoTasks,
    "two-towers": TwoTowers,
    "timed": Timed,
    "dense-mixture": DenseExperts,
    "dead-branch": DeadBranch,
    "counting": Counting,
}
