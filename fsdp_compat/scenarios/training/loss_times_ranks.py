"""Trainer's step is one process's whether or not the model's loss reads `num_items_in_batch`."""

import copy
from typing import Any

import torch
import transformers as tf
from torch import nn

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, layouts, reference, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case


class Tagger(nn.Module):
    """Takes any keyword, and reads none."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(toys.VOCAB, 8), nn.Linear(8, toys.VOCAB))

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, **kwargs: Any) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.cross_entropy(self.layers(input_ids).transpose(1, 2), labels)}


class WithPenalty(tf.Trainer):
    """Passes the count on and adds a term of its own, which stock does not multiply."""

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, outputs = super().compute_loss(model, inputs, True, kwargs["num_items_in_batch"])
        return penalized(loss, outputs)


def penalized(loss: torch.Tensor, outputs: Any) -> torch.Tensor:
    return 0.5 * loss + outputs.logits.square().mean()


def overridden() -> str:
    jobs.launch(1)
    model, batch = toys.t5(), {"input_ids": toys.tokens(4), "labels": toys.tokens(4, seed=2)}
    alone = copy.deepcopy(model)
    alone.register_forward_hook(lambda _, __, outputs: {"loss": penalized(outputs.loss, outputs)})
    options = jobs.arguments(4, optim="sgd", learning_rate=0.1, max_steps=2, average_tokens_across_devices=True)
    trainer = WithPenalty(model=model, args=tf.TrainingArguments(**options), train_dataset=toys.rows_of(batch))
    trainer.train()
    return reference.expect_weights(trainer.model_wrapped, reference.sgd(alone, batch, steps=2))


def train(fsdp: int, kind: str, batches: int = 1) -> str:
    jobs.launch(fsdp, **({} if kind == "t5" else {"auto_wrap_policy": "NO_WRAP"}))
    model, rows = toys.t5() if kind == "t5" else Tagger(), batches * rig.world()
    batch = {"input_ids": toys.tokens(rows), "labels": toys.tokens(rows, seed=2)}
    want = reference.sgd(model, batch, steps=2)
    options: dict[str, Any] = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": batches, "max_steps": 2}
    trainer = jobs.trainer(model, batch, optim="sgd", learning_rate=0.1, average_tokens_across_devices=True, **options)
    trainer.train()
    return reference.expect_weights(trainer.model_wrapped, want)


DIFFER, COUNTS = "weights differ", {"transformers": Range("4.49")}
CASES = [
    Case(train, (1, "plain"), fails_with=DIFFER, proven_on=("latest", "v4.54"), needs=COUNTS),
    Case(train, (1, "t5"), fails_with=DIFFER, proven_on=("latest",), needs=COUNTS),
    Case(overridden, fails_with=DIFFER, proven_on=("latest",), needs={"transformers": Range("5.0")}),
    Case(train, (2, "plain", 2), fails_with=DIFFER, proven_on=("latest", "v4.57"), needs=FSDP2_TRAINER, ranks=3),
    Case(layouts.loss, ("fsdp",), fails_with="the loss is", proven_on=("latest",), needs=layouts.LOADED_SHARDED),
]
