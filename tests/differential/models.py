"""The drawn jobs' models and data."""

import tempfile
from typing import Any

import torch
import transformers as tf
from torch import nn

from fsdp_compat.scenarios import jobs, qlora, toys, uneven_use
from tests.differential import twins
from tests.differential.recipe import Recipe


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
}
_ADAPTERS: dict[str, dict[str, Any]] = {
    "llama": {},
    "tied-llama": {},
    "t5": {"task_type": "SEQ_2_SEQ_LM"},
    "bert": {"task_type": "SEQ_CLS"},
}


def build(recipe: Recipe) -> Any:
    torch.manual_seed(0)
    model = (_MAKERS | twins.models(recipe.twin))[recipe.model]()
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


def embedding(model: Any) -> Any:
    return next(module for module in model.modules() if isinstance(module, nn.Embedding))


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
    if recipe.model == "timed":
        rows["timestep"] = ids[:, 1] / 100
    return {twins.renamed(name): value for name, value in rows.items()} if recipe.twin == "renamed" else rows
