"""DTensor gives each shard random numbers of its own by moving the device's generator, and then puts the host's back.

A shard that lies on the host, as under CPU offload, draws from the host's generator. So every rank and every layer gets
the same numbers, and `trunc_normal_` may never end. Here the host's generator follows the device's for the length of a
draw: shards differ, and replicas agree. Delete this patch when DTensor tracks the generator that a shard draws from.
"""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

from fsdp_compat.engine.messages import announce, is_announced
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.dtensor_parts import random_position
from fsdp_compat.fsdp.param_groups import shards_of
from fsdp_compat.fsdp.targets import FSDP2_GROUP
from fsdp_compat.fsdp.tensors import is_compiling, local_part

MAY_BE_ON_HOST = Demand()


def make_group(original: Original, group: Any, /, *args: Any, **kwargs: Any) -> None:
    original(group, *args, **kwargs)
    if any(shard.is_meta or shard.is_cpu for shard in map(local_part, shards_of(group))):
        MAY_BE_ON_HOST.turn_on()


@contextlib.contextmanager
def distribute_region(original: Original, tracker: Any, /, spec: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    import torch

    has_own_generator = any(generator is not None for generator in (*args, *kwargs.values()))
    with original(tracker, spec, *args, **kwargs):
        if has_own_generator or not tracker.distribute_region_enabled or is_compiling():
            yield
            return
        host = torch.default_generator
        before = host.get_state()
        seeded = host.manual_seed(zlib.crc32(random_position(tracker, spec))).get_state()
        try:
            yield
            if not is_announced(PATCH.id) and not host.get_state().equal(seeded):
                announce(PATCH.id, "shards on the host draw as those on the device do, so seed all ranks alike, once")
        finally:
            host.set_state(before)


PATCH = Patch(
    id="offload-random-init",
    fixes="weights that are drawn after sharding, with CPU offload, differ between ranks and between layers",
    symptom="With CPUOffloadPolicy, init_weights gives every shard and layer the same values, or trunc_normal_ hangs",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.5")},
    upstream="https://github.com/pytorch/pytorch/issues/196562",
    targets=(
        Wrap(FSDP2_GROUP, "FSDPParamGroup.__init__", make_group),
        Wrap(
            "torch.distributed.tensor._random",
            "OffsetBasedRNGTracker._distribute_region",
            distribute_region,
            demand=MAY_BE_ON_HOST,
        ),
    ),
)
