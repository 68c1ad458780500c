"""Joins this process to its ranks: on GPUs, on the simulated accelerator or on CPU.

Importing it loads no torch, so that a command which only launches jobs stays small.
"""

import datetime
import os
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdp_compat.engine import versions

if TYPE_CHECKING:
    import torch


class Wrong(AssertionError):
    """The job ran to its end, and its result is not one process's."""


@dataclass
class Launch:
    scratch: Path
    collective_timeout: float
    port_file: Path  # rank 0 takes any free port and writes it here
    backend: str
    variant: str | None = None
    is_varied: bool = False  # whether the job has had a place for the variant


launch: Launch | None = None  # None under torchrun


def backend() -> str:
    """One of gloo, sim and nccl."""
    import torch

    if launch:
        return launch.backend
    return "nccl" if torch.cuda.is_available() else "gloo"


def has_gpu() -> bool:
    return backend() == "nccl"


def is_on_cpu() -> bool:
    return backend() == "gloo"


def rank() -> int:
    return int(os.environ["RANK"])


def world() -> int:
    return int(os.environ["WORLD_SIZE"])


def device() -> "torch.device":
    import torch

    from fsdp_compat.rig import gpu_ranks

    if backend() == "sim":
        return torch.device("sim", int(os.environ.get("LOCAL_RANK", 0)))
    return gpu_ranks.card() if has_gpu() else torch.device("cpu")


def synchronize() -> None:
    import torch

    if has_gpu():
        torch.cuda.synchronize()


def scratch() -> Path:
    """A folder that the job's ranks share."""
    assert launch, "only the launcher's jobs have a scratch folder"
    return launch.scratch


def start(timeout: float = 600) -> None:
    """Join the process group. Call it before building an FSDP model, an Accelerator or TrainingArguments."""
    import torch.distributed as dist

    from fsdp_compat.rig import cpu_ranks, gpu_ranks

    if dist.is_initialized():
        return
    if not launch and "RANK" not in os.environ:
        raise SystemExit(f"This job needs ranks. Start it with: torchrun --nproc-per-node 2 {' '.join(sys.argv)}")
    warnings.simplefilter("ignore", FutureWarning)
    options: dict[str, Any] = {"timeout": datetime.timedelta(seconds=launch.collective_timeout if launch else timeout)}
    dist.distributed_c10d.default_pg_timeout = options["timeout"]  # for the groups that a job makes later
    if launch:
        options |= rendezvous()
    if is_on_cpu():
        cpu_ranks.enable()
    elif has_gpu():
        gpu_ranks.enable()
    dist.init_process_group(_collectives(), **options)


def rendezvous() -> dict[str, Any]:
    """The arguments of `init_process_group` with which the launcher's ranks find each other."""
    assert launch
    return {"store": _store(launch.port_file), "rank": rank(), "world_size": world()}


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
    import torch.distributed as dist

    if rank() == 0:
        store = dist.TCPStore("127.0.0.1", 0, world(), is_master=True, wait_for_workers=False)
        port_file.with_suffix(".part").write_text(str(store.port))
        port_file.with_suffix(".part").rename(port_file)
    while not port_file.exists():
        time.sleep(0.005)
    os.environ["MASTER_PORT"] = port_file.read_text()
    return store if rank() == 0 else dist.TCPStore("127.0.0.1", int(port_file.read_text()), world())


def _collectives() -> str:
    """An accelerator's group has no CPU back end, unless accelerate would give it one."""
    name = "simccl" if backend() == "sim" else backend()
    asked = os.getenv("FSDP_OFFLOAD_PARAMS") == "true" or os.getenv("FSDP_STATE_DICT_TYPE") == "FULL_STATE_DICT"
    if asked and not is_on_cpu() and versions.matches(accelerate=versions.Range("1.9")):
        return f"{device().type}:{name},cpu:gloo"
    return name
