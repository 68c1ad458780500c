"""`accelerate config` writes FSDP1's strategy as `fsdp_reshard_after_forward`, and accelerate then ignores it.

It prefers the older `sharding_strategy`, which both the launcher and the plugin fill with FULL_SHARD. Here the strategy
that was written wins over that default. Delete this patch when accelerate leaves `sharding_strategy` unset.
"""

import os

from fsdp_compat.engine.library_types import FsdpPlugin
from fsdp_compat.engine.messages import announce, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.wrapping.config_keys import NO_WRAP, STRATEGIES


def post_init(original: Original, plugin: FsdpPlugin) -> None:
    is_fsdp1 = int(plugin.fsdp_version or os.environ.get("FSDP_VERSION", "1")) == 1
    is_default = os.environ.get("FSDP_SHARDING_STRATEGY", "1").upper() in ("1", "FULL_SHARD")
    written = plugin.reshard_after_forward or os.environ.get("FSDP_RESHARD_AFTER_FORWARD")
    name = str(getattr(written, "name", written)).upper().lstrip("_")
    if is_fsdp1 and is_default and plugin.sharding_strategy is None and name in STRATEGIES[1:]:
        if "HYBRID" in name and not allows_replicas(plugin):
            warn_once(f"FULL_SHARD is used in place of {name}, which needs a wrap policy and a rank for every GPU")
        else:
            announce(PATCH.id, f"reshard_after_forward={name} takes effect, where accelerate would use FULL_SHARD")
            plugin.sharding_strategy = name
    original(plugin)


def allows_replicas(plugin: FsdpPlugin) -> bool:
    """Otherwise torch would refuse a job that runs as FULL_SHARD."""
    import torch

    policy = plugin.auto_wrap_policy or os.environ.get("FSDP_AUTO_WRAP_POLICY", NO_WRAP)
    fills_machines = int(os.environ.get("WORLD_SIZE", "1")) % max(torch.cuda.device_count(), 1) == 0
    return fills_machines and str(policy).upper() != NO_WRAP


PATCH = Patch(
    id="launched-strategy",
    fixes="FSDP1 uses the strategy that accelerate's config names in fsdp_reshard_after_forward",
    symptom="With fsdp_reshard_after_forward: HYBRID_SHARD or SHARD_GRAD_OP, the job runs as FULL_SHARD",
    kind=Kind.REPAIR,
    harm=Harm.TIME,
    affects={"accelerate": Range("1.6")},
    targets=(Wrap("accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.__post_init__", post_init),),
)
