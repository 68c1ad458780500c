"""save_pretrained on every rank must write whole weights, and on one rank must stop and say what to call."""

import torch.distributed as dist

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, saving, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def every_rank(fsdp: int, how: str) -> str:
    model = toys.llama(tied=True)
    sharded = jobs.shard(fsdp, model, **{"use_orig_params": how == "unwrapped"} if fsdp == 1 else {})
    (model if how == "unwrapped" else sharded).save_pretrained(rig.scratch() / "final")
    return saving.expect_saved(rig.scratch() / "final", toys.llama(tied=True))


def one_rank(fsdp: int) -> str:
    model, folder = jobs.shard(fsdp, toys.llama()), rig.scratch() / "final"
    if rig.rank() == 0:
        error = saving.error_of(lambda: model.save_pretrained(folder))
        rig.expect("on every rank" in error and not folder.exists(), f"the save ended with {error}")
    dist.barrier()
    model.save_pretrained(folder)
    return saving.expect_saved(folder, toys.llama())


WRONG, STORAGE = "missing or wrong|shared tensors", "invalid python storage"
CASES = [
    Case(every_rank, (1, "wrapped"), fails_with=WRONG, proven_on=("latest", "oldest")),
    Case(every_rank, (1, "unwrapped"), fails_with=WRONG, proven_on=("latest",)),
    Case(every_rank, (2, "wrapped"), fails_with=STORAGE, proven_on=("latest",), needs=FSDP2),
    Case(one_rank, (2,), fails_with=STORAGE, proven_on=("latest",), needs=FSDP2, env={"FSDP_COMPAT_SAVE_WAIT": "2"}),
]
