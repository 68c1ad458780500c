"""What torch.compile has done in this process. Imports no torch."""

import sys


def has_been_asked() -> bool:
    """Has anything been given to it? True on releases that do not tell."""
    if not (frames := sys.modules.get("torch._dynamo.eval_frame")):
        return False
    return any(backend is not None for backend in getattr(frames, "cached_backends", {0: True}).values())


def count() -> int:
    """Of the functions that it has compiled."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0)
