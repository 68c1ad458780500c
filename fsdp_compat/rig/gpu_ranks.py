"""Gives each rank a GPU, or lets all share the first."""

import os

import torch
import torch.distributed as dist


def card() -> torch.device:
    return torch.device("cuda", 0 if _are_short() else int(os.environ["LOCAL_RANK"]))


def enable() -> None:
    if _are_short():
        # NCCL refuses two ranks on one GPU unless they look like two hosts.
        os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        set_device, barrier = torch.cuda.set_device, dist.barrier
        torch.cuda.device_count = lambda: 1
        torch.cuda.set_device = lambda device: set_device(0)
        dist.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
    torch.cuda.set_device(card())


def _are_short() -> bool:
    """Ranks that claim to be on several machines are all on this one."""
    machine = int(os.environ["LOCAL_WORLD_SIZE"])
    is_claimed = "TORCHELASTIC_RUN_ID" not in os.environ and machine < int(os.environ["WORLD_SIZE"])
    return is_claimed or torch.cuda.device_count() < machine
