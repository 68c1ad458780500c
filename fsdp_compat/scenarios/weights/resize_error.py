"""Resizing a sharded model's embedding is refused, and training goes on as if it had not been tried."""

from typing import Any

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import habits, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def step(model: Any, rows: toys.Batch, number: int) -> None:
    model.resize_token_embeddings(toys.VOCAB)
    if units.is_sharded(model):
        try:
            model.resize_token_embeddings(toys.VOCAB + 8)
            rig.expect(False, "the call was not refused")
        except FsdpCompatError as error:
            rig.expect("before FSDP" in str(error), str(error))
    model(**rows).loss.backward()


def resize(fsdp: int) -> str:
    rig.start()
    return habits.expect_as_alone(fsdp, toys.llama(use_cache=False), step, ())


CASES = [
    Case(resize, (1,), fails_with="not enough values", proven_on=("latest", "v4.57", "oldest")),
    Case(resize, (2,), fails_with="got mixed|sharding strategy", proven_on=("latest",), needs=FSDP2),
]
