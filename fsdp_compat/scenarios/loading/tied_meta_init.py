"""Weights on rank 0 and meta elsewhere: every rank must get rank 0's values, still tied."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, meta_init
from fsdp_compat.scenarios.case import Case


def from_meta(name: str, route: str) -> str:
    if route == "accelerate":
        jobs.launch(1)
    else:
        rig.start()
    with torch.device("meta" if rig.rank() else "cpu"):
        model = meta_init.build(name)
    if route == "accelerate":
        from accelerate import Accelerator

        accelerator = Accelerator()
        accelerator.state.fsdp_plugin.param_init_fn = meta_init.to_empty
        model = accelerator.prepare(model)
    else:
        init_fn = meta_init.to_empty if route == "init-fn" else None
        model = jobs.shard(1, model, sync_module_states=True, param_init_fn=init_fn)
    return meta_init.expect_tied_training(model, name)


FAILS = meta_init.BROADCASTS_DIFFER
CASES = [
    Case(from_meta, ("llama", "init-fn"), fails_with=FAILS, proven_on=("latest", "v4.44", "oldest"), hangs=True),
    Case(from_meta, ("tangle", "reset"), fails_with=FAILS, proven_on=("latest", "v4.44"), hangs=True, ranks=3),
    Case(from_meta, ("tangle", "accelerate"), fails_with=FAILS, proven_on=("latest", "v4.44"), hangs=True),
    Case(from_meta, ("llama", "accelerate"), fails_with=f"NoneType|{FAILS}", proven_on=("latest",), hangs=True),
]
