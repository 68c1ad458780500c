"""Compiles device.cpp for the installed torch, once."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

from fsdp_compat.engine import versions
from fsdp_compat.engine.errors import FsdpCompatError

SOURCE = Path(__file__).with_name("device.cpp")
COMPILER = os.environ.get("CXX", "c++")


def why_unavailable() -> str | None:
    if not versions.matches(torch=versions.Range("2.7")):
        return "the simulated accelerator needs torch 2.7 or later"
    if not _path().exists() and not shutil.which(COMPILER):
        return (
            f"the simulated accelerator needs a C++20 compiler, and there is no {COMPILER!r}. Install g++, or set CXX"
        )
    return None


def library() -> Path:
    path, home = _path(), Path(torch.__file__).parent
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            abi = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
            command = [COMPILER, "-std=c++20", "-O1", "-shared", "-fPIC", "-w", abi, f"-I{home}/include", str(SOURCE)]
            command += [f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-o", str(path.with_suffix(".part"))]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise FsdpCompatError(f"{COMPILER} cannot compile the simulated accelerator:\n{done.stderr[-2000:]}")
            path.with_suffix(".part").rename(path)
    return path


def _path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fsdp_compat")
    digest = hashlib.sha256(SOURCE.read_bytes() + SOURCE.with_name("order.h").read_bytes()).hexdigest()
    return cache / f"sim-torch{torch.__version__}-{digest[:12]}.so"
