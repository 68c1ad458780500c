"""torch's norms that keep running statistics."""

from fsdp_compat.engine.library_types import Module


def is_plain_norm(module: Module) -> bool:
    """Does it run torch's own batch or instance norm? Those take a 16-bit input if all their vectors are fp32."""
    from torch import nn

    return getattr(type(module), "forward", None) in (nn.BatchNorm1d.forward, nn.InstanceNorm1d.forward)
