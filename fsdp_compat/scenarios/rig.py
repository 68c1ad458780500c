"""Joins this process to its ranks: NCCL where there is a GPU, and gloo on CPU otherwise."""

import datetime
import os
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat.scenarios import cpu_ranks


class Wrong(AssertionError):
    """The job ran to its end, and its result is not one process's."""


@dataclass(frozen=True)
class Launch:
    scratch: Path
    collective_timeout: float
    port_file: Path  # rank 0 takes any free port and writes it here


launch: Launch | None = None  # None under torchrun


def has_gpu() -> bool:
    return torch.cuda.is_available()


def rank() -> int:
    return int(os.environ["RANK"])


def world() -> int:
    return int(os.environ["WORLD_SIZE"])


def device() -> torch.device:
    if not has_gpu():
        return torch.device("cpu")
    return torch.device("cuda", 0 if _gpus_are_short() else int(os.environ["LOCAL_RANK"]))


def scratch() -> Path:
    """A folder that the job's ranks share."""
    assert launch, "only the launcher's jobs have a scratch folder"
    return launch.scratch


def start(timeout: float = 600) -> None:
    """Join the process group. Call it before building an FSDP model, an Accelerator or TrainingArguments."""
    if dist.is_initialized():
        return
    if not launch and "RANK" not in os.environ:
        raise SystemExit(f"This job needs ranks. Start it with: torchrun --nproc-per-node 2 {' '.join(sys.argv)}")
    warnings.simplefilter("ignore", FutureWarning)
    options: dict[str, Any] = {"timeout": datetime.timedelta(seconds=launch.collective_timeout if launch else timeout)}
    dist.distributed_c10d.default_pg_timeout = options["timeout"]  # for the groups that a job makes later
    if launch:
        options |= {"store": _store(launch.port_file), "rank": rank(), "world_size": world()}
    if not has_gpu():
        cpu_ranks.enable()
    elif _gpus_are_short():
        _share_first_gpu()
    if has_gpu():
        torch.cuda.set_device(device())
    dist.init_process_group("cuda:nccl,cpu:gloo" if has_gpu() else "gloo", **options)


def mesh(*shape: int) -> Any:
    """A device mesh for `fully_shard`: all ranks in a row, or (replicas, shards)."""
    from torch.distributed.device_mesh import init_device_mesh

    names = ("replicate", "shard") if len(shape) == 2 else None
    return init_device_mesh(device().type, shape or (world(),), mesh_dim_names=names)


def expect(right: object, figure: str) -> str:
    """Raise Wrong unless `right`. Returns the figure, for the job to return."""
    if not right:
        raise Wrong(f"rank {rank()}: {figure}")
    return figure


def _store(port_file: Path) -> Any:
    if rank() == 0:
        store = dist.TCPStore("127.0.0.1", 0, world(), is_master=True, wait_for_workers=False)
        port_file.with_suffix(".part").write_text(str(store.port))
        port_file.with_suffix(".part").rename(port_file)
    while not port_file.exists():
        time.sleep(0.005)
    os.environ["MASTER_PORT"] = port_file.read_text()
    return store if rank() == 0 else dist.TCPStore("127.0.0.1", int(port_file.read_text()), world())


def _gpus_are_short() -> bool:
    return torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"])


def _share_first_gpu() -> None:
    # NCCL refuses two ranks on one GPU unless they look like two hosts.
    os.environ.update(NCCL_HOSTID=f"host{rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    set_device, barrier = torch.cuda.set_device, dist.barrier
    torch.cuda.device_count = lambda: 1
    torch.cuda.set_device = lambda device: set_device(0)
    dist.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
