"""The drawn jobs' models and data. The plain ones have habits that trip a wrap."""

import tempfile
from typing import Any

import torch
import transformers as tf
from torch import nn

from differential.recipe import Recipe
from fsdp_compat.selftest.scenarios import jobs, qlora, toys, tricky, uneven_use


class Looking(tricky.Net):
    """Looks at its blocks' parameters, and computes with none."""

    def body(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            weights = list(layer.parameters())
            with torch.set_grad_enabled(torch.is_grad_enabled() and any(p.device == hidden.device for p in weights)):
                hidden = layer(hidden.to(weights[0].device))
        return hidden


class Penalized(tricky.Net):
    def body(self, hidden: torch.Tensor) -> torch.Tensor:
        return super().body(hidden) * (1 + 1e-4 * sum(weight.float().square().sum() for weight in self.parameters()))


class Normalizing(tricky.Net):
    """Keeps a running mean, of a weight so that every rank has the same."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(tricky.WIDTH))
        self.register_buffer("mean", torch.zeros(tricky.WIDTH))

    def body(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.training:
            self.mean.lerp_(self.gain.detach(), 0.0)
        return super().body(hidden * self.gain - self.mean)


class TwoTasks(tricky.Net):
    """All ranks use one of two heads in a step."""

    def __init__(self) -> None:
        super().__init__()
        self.tasks = nn.ModuleDict({name: nn.Linear(tricky.WIDTH, tricky.WIDTH) for name in "01"})

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, step: int = 0) -> dict[str, torch.Tensor]:
        logits = self.head(self.tasks[str(step % 2)](self.body(self.embedding(input_ids))))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())}


class TwoTowers(tricky.Net):
    """All ranks run a second stack of blocks in every other step."""

    def __init__(self) -> None:
        super().__init__()
        self.tower = nn.Sequential(tricky.Block(), tricky.Block())

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, extra: Any = None) -> dict[str, torch.Tensor]:
        hidden = self.embedding(input_ids)
        if extra is not None:
            hidden = hidden + self.tower(self.embedding(extra))
        logits = self.head(self.body(hidden))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())}


def bert() -> Any:
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 16}
    return tf.BertForSequenceClassification(tf.BertConfig(vocab_size=toys.VOCAB, **shape, **still))


_MAKERS = {
    "llama": toys.llama,
    "tied-llama": lambda: toys.llama(tied=True),
    "t5": toys.t5,
    "bert": bert,
    "llava": uneven_use.llava,
    "plain": tricky.Net,
    "tied-plain": lambda: tricky.build("tied-head"),
    "looking": Looking,
    "penalized": Penalized,
    "normalizing": Normalizing,
    "two-tasks": TwoTasks,
    "two-towers": TwoTowers,
}
_ADAPTERS: dict[str, dict[str, Any]] = {
    "llama": {},
    "tied-llama": {},
    "t5": {"task_type": "SEQ_2_SEQ_LM"},
    "bert": {"task_type": "SEQ_CLS"},
}


def build(recipe: Recipe) -> Any:
    torch.manual_seed(0)
    model = _MAKERS[recipe.model]()
    if recipe.base != "none":
        with tempfile.TemporaryDirectory() as folder, jobs.alone():
            model.config.save_pretrained(folder)
            torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
            model = qlora.load(folder, recipe.base)
    if "unused-head" in recipe.habits:
        model.value_head = nn.Linear(64, 128)
    if recipe.lora:
        options = _ADAPTERS.get(recipe.model, {"task_type": None, "target_modules": ["up"]})
        model = toys.lora(model, init_lora_weights=False, **options)
    return model.train()


def block_classes(model: Any) -> set[type]:
    return {type(module) for module in model.modules() if type(module).__name__.endswith(_BLOCKS)}


_BLOCKS = ("Block", "coderLayer", "BertLayer")


def batch(recipe: Recipe, number: int, step: int = 0) -> dict[str, Any]:
    """Two rows. Every batch has as many labels, so the mean of their losses is the loss of them all."""
    ids = toys.tokens(2, 8, seed=number)
    if recipe.model == "bert":
        return {"input_ids": ids, "labels": ids[:, 0] % 2}
    rows: dict[str, Any] = {"input_ids": ids, "labels": toys.tokens(2, 8, seed=1000 + number)}
    rows["labels"][:, 0] = -100
    if recipe.model == "two-tasks":
        rows["step"] = step
    if recipe.model == "two-towers" and step % 2:
        rows["extra"] = ids.flip(1)
    if recipe.model == "llava" and (step % 2 or recipe.by_trainer):
        ids[:, :4] = 1
        rows["pixel_values"] = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(number))
    return rows
