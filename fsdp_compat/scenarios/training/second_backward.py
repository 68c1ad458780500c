"""Two backward passes in a row add up as on one process."""

from typing import Any

from fsdp_compat.scenarios import habits, toys
from fsdp_compat.scenarios.case import BF16, READS_SHARD, Case


def retained(model: Any, rows: toys.Batch, number: int) -> None:
    output = model(**rows)
    output.loss.backward(retain_graph=True)
    output.logits.float().square().mean().backward(retain_graph=number == 0)


def two_losses(model: Any, rows: toys.Batch, number: int) -> None:
    losses = [model(**{key: value.roll(shift, 1) for key, value in rows.items()}).loss for shift in (0, 1)]
    for loss in losses[:: 1 if number else -1]:
        loss.backward()


def train(habit: str, *flags: str) -> str:
    habits.start(1, flags)
    return habits.expect_as_alone(1, toys.llama(use_cache=False), globals()[habit], flags)


FAILS = f"{READS_SHARD}|no attribute 'data'|Expects tensor to be unsharded|Expects `Tensor` to have been saved"
CASES = [
    Case(train, ("retained",), fails_with=FAILS, proven_on=("latest", "v4.57", "oldest")),
    Case(train, ("retained", "flat", "bf16", "zero2"), fails_with=FAILS, proven_on=("latest",), needs=BF16),
    Case(train, ("two_losses", "bf16"), fails_with=FAILS, proven_on=("latest", "v4.57"), needs=BF16),
]
