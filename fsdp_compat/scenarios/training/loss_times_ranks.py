"""Trainer's step is one process's whether or not the model's loss reads `num_items_in_batch`."""

from typing import Any

import torch
from torch import nn

from fsdp_compat.scenarios import jobs, reference, rig, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case
from fsdp_compat.versions import Range


class Tagger(nn.Module):
    """Takes any keyword, and reads none."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(toys.VOCAB, 8), nn.Linear(8, toys.VOCAB))

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, **kwargs: Any) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.cross_entropy(self.layers(input_ids).transpose(1, 2), labels)}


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
    Case(train, (2, "plain", 2), fails_with=DIFFER, proven_on=("latest", "v4.57"), needs=FSDP2_TRAINER, ranks=3),
]
