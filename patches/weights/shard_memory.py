"""FSDP2 pads and pins a shard anew after it was replaced or moved, and loses track of what else refers to it."""

import weakref
from typing import Any

from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.states import param_groups, state_of
from fsdp_compat.fsdp.targets import FSDP2, FSDP2_PARAM
from fsdp_compat.fsdp.weights.shard_memory import follow_values, is_padded, moved_in_name_only, share_memory

# These hold FSDP's records of parameters. A shard is known by its id, since a weak reference would block `Module.to`.
_last_holders: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_tied: "weakref.WeakSet[Any]" = weakref.WeakSet()


def reset_shard(original: Original, param: Any, /) -> None:
    original(param)
    shard = param.sharded_param
    if shard.is_meta or not is_padded(param):
        return
    earlier = _last_holders.get(id(shard), param)
    _last_holders[id(shard)] = param
    if earlier is not param and earlier.sharded_param is shard:
        say = announce if shard.requires_grad else note
        say(TIED_SHARDS.id, "every holder of a weight that was tied after fully_shard sees its updates")
        _tied.update((earlier, param))
    if param in _tied:
        for holder in _tied:
            if holder.sharded_param is shard:
                share_memory(holder, param)


TIED_SHARDS = Patch(
    id="tied-shards",
    fixes="a weight that is tied after fully_shard trains as one, also if its rows do not divide by the ranks",
    symptom="With embeddings that were tied after fully_shard, the last rows of one holder never change",
    cause="""
        At the first pass each holder of an uneven shard pads it into new memory, and points the shard there. The
        earlier holders go on gathering from their own, so they never see the updates of the last ranks. Here they all
        gather from the newest. Delete this patch when DTensor pads its own shards, or FSDP2 refuses such a tie.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range("2.6")},
    upstream="https://github.com/pytorch/pytorch/pull/176225",
    targets=(Wrap(FSDP2_PARAM, "FSDPParam.reset_sharded_param", reset_shard),),
)


def convert(original: Original, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(unit, *args, **kwargs)
    for group in param_groups(state_of(unit)):
        for param in moved_in_name_only(group):
            note(MOVED_OFFLOADED.id, "offloaded shards stay on the host when their model is moved")
            follow_values(param)
    return result


MOVED_OFFLOADED = Patch(
    id="moved-offloaded-model",
    fixes="a model with FSDP2's CPU offload still trains and saves after model.to(device)",
    symptom='RuntimeError: Attempted to set the storage of a tensor on device "cpu" to a storage on different device',
    cause="""
        `Module.to` moves each shard to the device, and FSDP2 at once pins its values on the host again. The shard then
        names a device that does not hold it, and `state_dict` and training fail. Here the shard and its gradient go
        back to the host with the values. Delete this patch when `reset_sharded_param` does that.
    """,
    kind=Kind.REPAIR,
    harm=Harm.CRASH,
    affects={"torch": Range("2.6")},
    upstream="https://github.com/verl-project/verl/issues/5995",
    targets=(Wrap(FSDP2, "FSDPModule._apply", convert),),
)
