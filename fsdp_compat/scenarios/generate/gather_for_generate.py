"""`generate` gathers what fits once a call, and gives one process's tokens."""

from typing import Any
from unittest import mock

import torch

from fsdp_compat import rig
from fsdp_compat.features.generate import memory_budget
from fsdp_compat.fsdp import devices
from fsdp_compat.fsdp.gathered.base import UnitCopy
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def generate(fsdp: int, room: str) -> str:
    """With room for half, rank 0 has more, so the ranks must agree."""
    rig.start()
    alone, model = toys.llama(layers=6).to(rig.device()).eval(), jobs.shard(fsdp, toys.llama(layers=6)).eval()
    free = 4 * alone.num_parameters() / memory_budget.SAFE_SHARE * (0.6 if room == "half" and rig.rank() else 2)
    ask: dict[str, Any] = {"input_ids": toys.tokens(1, seed=rig.rank()).to(rig.device()), "eos_token_id": None}
    ask["max_new_tokens"] = 6 - rig.rank()
    counting = mock.patch.object(UnitCopy, "gather", autospec=True, side_effect=UnitCopy.gather)
    with mock.patch.object(devices, "free_bytes", lambda _: free), counting as gathers:
        rig.expect(torch.equal(model.generate(**ask), alone.generate(**ask)), "other tokens")
    most = 7 if room == "all" else 4 + 3 * 6
    return rig.expect(gathers.call_count <= most, f"{gathers.call_count} gathers for 6 tokens of 7 units")


WRONG = "wrong: .*gathers"
CASES = [
    Case(generate, (1, "all"), fails_with=WRONG, proven_on=("latest", "oldest")),
    Case(generate, (1, "half"), fails_with=WRONG, proven_on=("latest",), ranks=3),
    Case(generate, (2, "all"), fails_with=WRONG, proven_on=("latest", "v4.57"), needs=FSDP2),
    Case(generate, (2, "half"), fails_with=WRONG, proven_on=("latest",), needs=FSDP2),
]
