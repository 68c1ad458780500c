"""A tie that only rank 0 has must stop every rank with its names, and the error's way out must work."""

from typing import Any

from accelerate import init_empty_weights

from fsdp_compat import rig
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.scenarios import jobs, toys, tricky
from fsdp_compat.scenarios.case import COLLECTIVES_DIFFER, FSDP2, Case


def _sharded(ties_again: bool) -> Any:
    model = toys.llama(tied=True, use_cache=False)
    if rig.rank():
        with init_empty_weights():
            model.lm_head.weight = model.model.embed_tokens.weight  # as the model's own constructor does
        model.lm_head.to_empty(device="cpu")
    if ties_again:
        model.tie_weights()
    return jobs.shard(2, model)


def tied_on_rank_0() -> str:
    rig.start()
    tricky.train(_sharded(ties_again=True), steps=1)
    try:
        tricky.train(_sharded(ties_again=False), steps=1)
    except FsdpCompatError as error:
        return rig.expect("model.embed_tokens.weight and lm_head.weight" in str(error), f"refused: {error}")
    return rig.expect(False, "it trained different models")


CASES = [
    Case(
        tied_on_rank_0,
        fails_with=f"{COLLECTIVES_DIFFER}|different models",
        proven_on=("latest", "v4.57"),
        needs=FSDP2,
        hangs=True,
    )
]
