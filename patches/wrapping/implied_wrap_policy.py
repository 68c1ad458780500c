"""accelerate's FSDP plugin reads `min_num_params` and the layer names only if their policy is named as well.

Otherwise the model becomes one unit and saves no memory. Delete this patch when each setting implies its policy.
"""

import os
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.wrapping import policies

UNSET_SIZES = ("0", "100000000")  # `accelerate launch` exports the second when the user has set none


def post_init(original: Original, plugin: Any) -> None:
    if plugin.auto_wrap_policy is None and "FSDP_AUTO_WRAP_POLICY" not in os.environ:
        if plugin.transformer_cls_names_to_wrap or os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP"):
            plugin.auto_wrap_policy = "TRANSFORMER_BASED_WRAP"
        elif plugin.min_num_params or os.environ.get("FSDP_MIN_NUM_PARAMS", "0") not in UNSET_SIZES:
            plugin.auto_wrap_policy = "SIZE_BASED_WRAP"
        if plugin.auto_wrap_policy:
            announce(PATCH.id, f"no wrap policy is named, so the plugin's settings select {plugin.auto_wrap_policy}")
    original(plugin)


PATCH = Patch(
    id="implied-wrap-policy",
    fixes="the FSDP plugin's min_num_params or layer names take effect when no policy is named",
    symptom="FullyShardedDataParallelPlugin(min_num_params=...) makes one unit, and FSDP saves no memory",
    needs=policies.MAKE_NEW_UNITS_SAFE,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"accelerate": Range("0.34")},
    targets=(Wrap("accelerate.utils.dataclasses", "FullyShardedDataParallelPlugin.__post_init__", post_init),),
)
