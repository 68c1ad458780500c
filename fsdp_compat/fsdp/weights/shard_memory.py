"""The memory from which FSDP2 gathers a parameter, where it has parted from the shard. Imports no torch at the top."""

from typing import Any

from fsdp_compat.fsdp.states import ParamGroup


def is_padded(param: Any) -> bool:
    """Is this parameter of an FSDP2 group padded on some rank? All ranks get the same answer."""
    ranks = getattr(param.mesh_info, "shard_mesh_size", 1)
    return param._orig_size.numel() != param.padded_sharded_param_size.numel() * ranks


def share_memory(param: Any, source: Any) -> None:
    """Make one parameter of an FSDP2 group gather from the memory of another, which has the same shard."""
    param._sharded_param_data = source._sharded_param_data


def moved_in_name_only(group: ParamGroup) -> list[Any]:
    """List the parameters whose shard names another device than the one that holds its values."""
    return [p for p in group.fsdp_params if p.sharded_param.device != p.sharded_param._local_tensor.device]


def follow_values(param: Any) -> None:
    """Put the shard and its gradient on the device of its values. It stays the object that an optimizer holds."""
    import torch

    shard = param.sharded_param
    gradient, shard.grad = shard.grad, None
    with torch.no_grad():
        at_home = param.to_sharded_dtensor(shard._local_tensor)
        torch.utils.swap_tensors(shard, torch.nn.Parameter(at_home, shard.requires_grad))
        param.reset_sharded_param()
        if gradient is not None:
            shard.grad = gradient.to(shard.device)
