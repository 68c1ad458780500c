"""What FSDP1's CPU offload keeps on the host. Imports no torch at the top."""

from typing import Any

from fsdp_compat.fsdp.states import ParamGroup


def is_offloaded(handle: ParamGroup) -> bool:
    return handle._offload_params


def use_pinned_weights(handle: ParamGroup) -> None:
    """Make the parameters views of the pinned copy that the first use has made, as the end of a forward pass would."""
    flat = handle.flat_param
    if handle._writeback_orig_params():  # the user has given some of them new data
        flat._local_shard.copy_(flat.data)
    flat.data = flat._local_shard
    handle._use_sharded_views()


def host_gradient(handle: ParamGroup) -> Any:
    """What earlier backward passes have left, or None. The next reduction overwrites it."""
    gradient = handle.flat_param.grad if handle._offload_params else None
    return gradient if gradient is not None and gradient.device != handle.device else None


def has_gradient_on_device(handle: ParamGroup) -> bool:
    """As between the passes of `no_sync`, and on CPU ranks."""
    flat = handle.flat_param
    return hasattr(flat, "_saved_grad_shard") or (flat.grad is not None and flat.grad.device == handle.device)


def fetch_gradient(handle: ParamGroup) -> None:
    """Put it where it would be without offload."""
    flat, on_device = handle.flat_param, host_gradient(handle).to(handle.device)
    flat.grad = flat.new_empty(()).expand(flat.shape)  # `grad` takes only what matches the parameter; `data` takes any
    flat.grad.data = on_device
