"""Ranks whose empty model has lost its ties must still get rank 0's values and ties."""

import contextlib

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, meta_init
from fsdp_compat.scenarios.case import Case


def untied_elsewhere(name: str, strategy: str) -> str:
    from accelerate import init_empty_weights

    rig.start()
    with init_empty_weights() if rig.rank() else contextlib.nullcontext():
        model = meta_init.build(name)
    hybrid = meta_init.two_by_two() if strategy == "hybrid" else {}
    model = jobs.shard(1, model, sync_module_states=True, param_init_fn=meta_init.to_empty, **hybrid)
    return meta_init.expect_tied_training(model, name)


FAILS = meta_init.BROADCASTS_DIFFER
CASES = [
    Case(untied_elsewhere, ("tangle", "full"), fails_with=FAILS, proven_on=("latest", "v4.44"), hangs=True),
    Case(untied_elsewhere, ("tangle", "hybrid"), fails_with=FAILS, proven_on=("latest",), hangs=True, ranks=4),
]
