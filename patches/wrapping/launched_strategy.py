"""`accelerate config` writes FSDP1's strategy as `fsdp_reshard_after_forward`, and accelerate then ignores it.

It prefers the older `sharding_strategy`, which both the launcher and the plugin fill with FULL_SHARD. Any other takes
more memory, so a job keeps that one, and is told what to write. Delete this patch when accelerate leaves
`sharding_strategy` unset.
"""

import os

from fsdp_compat.engine.library_types import FsdpPlugin
from fsdp_compat.engine.messages import note, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.wrapping.config_keys import STRATEGIES


def post_init(original: Original, plugin: FsdpPlugin) -> None:
    written = plugin.reshard_after_forward or os.environ.get("FSDP_RESHARD_AFTER_FORWARD")
    name = str(getattr(written, "name", written)).upper().lstrip("_")
    is_fsdp1 = int(plugin.fsdp_version or os.environ.get("FSDP_VERSION", "1")) == 1
    is_default = os.environ.get("FSDP_SHARDING_STRATEGY", "1").upper() in ("1", "FULL_SHARD")
    if is_fsdp1 and is_default and plugin.sharding_strategy is None and name in STRATEGIES[1:]:
        note(PATCH.id, "a strategy that has no effect is reported")
        warn_once(
            f"reshard_after_forward={name} has no effect, and FULL_SHARD is used: write fsdp_sharding_strategy: {name} "
            "in accelerate's config, or give the plugin that sharding_strategy"
        )
    original(plugin)


PATCH = Patch(
    id="launched-strategy",
    fixes="an FSDP1 strategy that accelerate ignores in fsdp_reshard_after_forward draws a warning with what to write",
    symptom="With fsdp_reshard_after_forward: HYBRID_SHARD or SHARD_GRAD_OP, the job runs as FULL_SHARD",
    kind=Kind.REPAIR,
    harm=Harm.TIME,
    affects={"accelerate": Range("1.6")},
    targets=(Wrap("accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.__post_init__", post_init),),
)
