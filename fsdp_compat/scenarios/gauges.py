"""Measures what FSDP holds while a job runs."""

from collections.abc import Callable
from typing import Any

from torch.distributed.fsdp._init_utils import FlatParamHandle


def peak_gathered_share(step: Callable[[], object]) -> float:
    """Run `step` and return the largest share of the FSDP1 weights that it used which was gathered at once."""
    unshard, peak = FlatParamHandle.unshard, 0
    flats: dict[int, Any] = {}

    def watched(handle: Any) -> None:
        nonlocal peak
        unshard(handle)
        flats[id(handle)] = handle.flat_param
        peak = max(peak, sum(flat._full_param_padded.untyped_storage().nbytes() for flat in flats.values()))

    FlatParamHandle.unshard = watched
    try:
        step()
    finally:
        FlatParamHandle.unshard = unshard
    return peak / sum(flat._unpadded_unsharded_size.numel() * flat.element_size() for flat in flats.values())
