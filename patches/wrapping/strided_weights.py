"""`fully_shard` refuses a weight that is not contiguous, such as a transposed matrix or one in `channels_last`.

It copies every weight into its shards anyway, so here it is given a contiguous one. Two parameters on the same memory,
as a matrix and its transpose, are still refused: their shards would train apart. Delete this patch when FSDP2 takes
such weights.
"""

import weakref
from typing import Any, NamedTuple

from fsdp_compat.engine.errors import error_like
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.targets import FSDP2_PARAM


class Extent(NamedTuple):
    """Where a weight lay in its storage, in bytes."""

    start: int
    end: int
    has_gaps: bool  # as a slice of columns has, between whose rows another may lie
    is_strided: bool
    trains: bool

    @classmethod
    def of(cls, param: Any) -> "Extent":
        length = 1 + sum((size - 1) * stride for size, stride in zip(param.shape, param.stride(), strict=True))
        start, width = param.storage_offset(), param.element_size()
        has_gaps, is_strided = length > param.numel(), not param.is_contiguous()
        return cls(start * width, (start + length) * width, has_gaps, is_strided, param.requires_grad)

    def overlaps(self, other: "Extent") -> bool:
        if self.has_gaps and other.has_gaps:
            return self.start == other.start
        return self.start < other.end and other.start < self.end


# For each storage that is still in use, the weights that have been sharded from it.
_taken: "weakref.WeakKeyDictionary[Any, set[Extent]]" = weakref.WeakKeyDictionary()


def init_sharded_param(original: Original, owner: Any, /, param: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if type(param) is not torch.nn.Parameter or param.layout is not torch.strided or not param.numel():
        return original(owner, param, *args, **kwargs)
    own, others = Extent.of(param), _taken.setdefault(param.untyped_storage(), set())
    suspects = [other for other in others if (own.is_strided or other.is_strided) and (own.trains or other.trains)]
    if any(map(own.overlaps, suspects)):
        raise error_like(
            NotImplementedError,
            f"A weight of shape {tuple(param.shape)} shares its memory with another, and one is not contiguous. "
            "FSDP2 would train the two apart. Keep one parameter, and transpose it in forward.",
        )
    others.add(own)
    if not own.is_strided:
        return original(owner, param, *args, **kwargs)
    note(PATCH.id, "a weight that is not contiguous is sharded as a contiguous one")
    strided, param.data = param.data, param.data.contiguous()  # the user's functions may know it by identity
    try:
        return original(owner, param, *args, **kwargs)
    finally:
        param.data = strided


PATCH = Patch(
    id="strided-weights",
    fixes="FSDP2 shards a weight that is transposed, sliced or in channels_last",
    symptom="NotImplementedError: FSDP does not support non-contiguous parameters yet",
    kind=Kind.RESCUE,
    harm=Harm.CRASH,
    affects={"torch": Range("2.6")},
    upstream="https://github.com/pytorch/torchtitan/pull/1180",
    targets=(Wrap(FSDP2_PARAM, "FSDPParam._init_sharded_param", init_sharded_param),),
)
