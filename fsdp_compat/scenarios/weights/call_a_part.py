"""Training through parts of the model gives what it gives on one process."""

from typing import Any

import torch
from torch.nn import functional

from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import habits, toys
from fsdp_compat.scenarios.case import BF16, FSDP2, FSDP2_ACCELERATE, READS_SHARD, Case


def backbone_and_head(model: Any, rows: toys.Batch, number: int) -> None:
    logits = model.model(input_ids=rows["input_ids"])[0] @ model.lm_head.weight.T
    model.zero_grad()
    functional.cross_entropy(logits.flatten(0, 1).float(), rows["input_ids"].flatten()).backward()


def embedding_first(model: Any, rows: toys.Batch, number: int) -> None:
    with torch.no_grad():
        target = model.model(input_ids=rows["input_ids"])[0]
    output = model(inputs_embeds=model.get_input_embeddings()(rows["input_ids"]), labels=rows["labels"])
    (output.loss + (output.logits[..., :32] - target).square().mean()).backward()


def inner_model(model: Any, rows: toys.Batch, number: int) -> None:
    with torch.no_grad():
        model(**rows)
    (model if number == 1 else units.inner(model))(**rows).loss.backward()


def inside_a_block(model: Any, rows: toys.Batch, number: int) -> None:
    features = torch.linspace(-1, 1, 32, device=rows["labels"].device) * rows["input_ids"][..., None] / 100
    loss = (model.model.layers[1].mlp(features) - 1).square().mean()
    (loss + model(**rows).loss if number else loss).backward()


def block_first(model: Any, rows: toys.Batch, number: int) -> None:
    """Its embedding is a unit."""
    loss = model.model.embed_tokens(rows["input_ids"]).square().mean()
    (loss if number == 1 else loss + model(**rows).loss).backward()


def call(fsdp: int, habit: str, *flags: str) -> str:
    habits.start(fsdp, flags)
    model = toys.llama(use_cache=False, tied="tied" in flags)
    blocks = (torch.nn.Embedding, *toys.blocks(model)) if habit == "block_first" else ()
    return habits.expect_as_alone(fsdp, model, globals()[habit], flags, *blocks)


FAILS = f"{READS_SHARD}|single root module|lazily initialized|should not have been set"
ALL, MAIN = ("latest", "v4.57", "oldest"), ("latest", "v4.57")
CASES = [
    Case(call, (1, "backbone_and_head", "accelerate"), fails_with=FAILS, proven_on=ALL),
    Case(call, (1, "backbone_and_head", "no-shard", "bf16"), fails_with=f"{FAILS}|wrong: .*weights", proven_on=MAIN),
    Case(call, (1, "embedding_first", "flat", "bf16", "tied"), fails_with=FAILS, proven_on=MAIN, ranks=3, needs=BF16),
    Case(call, (1, "inner_model", "zero2"), fails_with=f"{FAILS}|wrong: .*weights|in states", proven_on=ALL),
    Case(call, (1, "inside_a_block"), fails_with=FAILS, proven_on=("latest",)),
    Case(call, (1, "block_first"), fails_with=FAILS, proven_on=ALL),
    Case(call, (2, "backbone_and_head", "accelerate"), fails_with=FAILS, proven_on=MAIN, needs=FSDP2_ACCELERATE),
    Case(call, (2, "embedding_first", "accelerate", "tied"), fails_with=FAILS, proven_on=MAIN, needs=FSDP2_ACCELERATE),
    Case(call, (2, "embedding_first"), fails_with=f"{FAILS}|wrong: .*weights", proven_on=MAIN, needs=FSDP2),
    Case(call, (2, "inside_a_block"), fails_with=FAILS, proven_on=("latest",), needs=FSDP2),
    Case(call, (2, "block_first"), fails_with=FAILS, proven_on=MAIN, needs=FSDP2),
]
