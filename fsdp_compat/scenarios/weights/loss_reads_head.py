"""A compute_loss that multiplies by the head's weight itself, a chunk at a time, trains and evaluates as alone."""

import copy
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import READS_SHARD, Case


def chunked_loss(model: Any, inputs: toys.Batch, return_outputs: bool = False, **_: Any) -> Any:
    def of_chunk(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = hidden.to(model.lm_head.weight.dtype) @ model.lm_head.weight.T
        return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")

    hidden = model(input_ids=inputs["input_ids"], output_hidden_states=True).hidden_states[-1][:, :-1].flatten(0, 1)
    labels = inputs["labels"][:, 1:].flatten()
    chunks = zip(hidden.split(8), labels.split(8), strict=True)
    loss = sum(checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks) / len(labels)
    return (loss, {}) if return_outputs else loss


def train(*flags: str) -> str:
    """Flags: tied, bf16, no-shard."""
    strategy = "NO_SHARD" if "no-shard" in flags else "FULL_SHARD"
    jobs.launch(1, sharding_strategy=strategy, reshard_after_forward=strategy)
    model, batch = toys.llama(tied="tied" in flags, use_cache=False), toys.lm_batch(2 * rig.world())
    start, want = copy.deepcopy(model), reference.sgd(model, batch, steps=4)
    options: dict[str, Any] = {"optim": "sgd", "learning_rate": 0.1, "eval_strategy": "steps", "eval_steps": 2}
    trainer = jobs.trainer(model, batch, prediction_loss_only=True, bf16="bf16" in flags, **options)
    trainer.compute_loss, trainer.model_accepts_loss_kwargs = chunked_loss, False
    trainer.train()
    got, wanted = trainer.evaluate()["eval_loss"], want(**toys.on_device(batch)).loss.item()
    rig.expect(abs(got - wanted) < 0.02, f"the evaluation's loss is {got:.3f}, and {wanted:.3f} on one process")
    if "bf16" in flags:
        return reference.expect_updates(trainer.model, want, start)
    return reference.expect_weights(trainer.model, want)


CASES = [Case(train, ("tied",), fails_with=READS_SHARD, proven_on=("latest", "v4.57"))]
