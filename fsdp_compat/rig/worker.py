"""The life of one forked rank: set up its environment, apply the patches, run the job and report."""

import contextlib
import importlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.engine import settings
from fsdp_compat.rig.launcher import Job
from fsdp_compat.tools import switches


def main(job: Job, number: int, folder: Path) -> NoReturn:
    try:
        os.setpgid(0, 0)  # so that the server can end whatever the job starts
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(folder / f"rank{number}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(log, stream)
        watchdog = threading.Thread(target=die_with, args=(os.getppid(),), daemon=True)
        watchdog.start()

        set_environment(job, number)
        scratch = Path(job.scratch or folder / "scratch")
        rig.launch = rig.Launch(scratch, job.collective_timeout, folder / "port", job.backend, job.variant)
        rig.launch.scratch.mkdir(parents=True, exist_ok=True)
        draft = folder / f"rank{number}.part"
        draft.write_text(json.dumps(attempt(job) | {"is_varied": rig.launch.is_varied}, default=repr))
        sys.stdout.flush()
        sys.stderr.flush()
        draft.rename(draft.with_suffix(".json"))
        watchdog.join()  # leaving now would break the connections of ranks that are still at work
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def die_with(server: int) -> None:
    while os.getppid() == server:
        time.sleep(0.5)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(0, signal.SIGKILL)


def set_environment(job: Job, number: int) -> None:
    per_node = job.ranks // job.nodes
    del os.environ[settings.DISABLE]
    os.environ.update(
        RANK=str(number),
        WORLD_SIZE=str(job.ranks),
        LOCAL_RANK=str(number % per_node),
        LOCAL_WORLD_SIZE=str(per_node),
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    os.environ.update(job.env)


def attempt(job: Job) -> dict[str, Any]:
    try:
        if job.backend == "sim":
            importlib.import_module("fsdp_compat.rig.sim.libraries").enable(rig.device())
        switches.apply()
        fsdp_compat.apply()
        module, _, name = str(job.function).partition(":")
        value = getattr(importlib.import_module(module), name)(*job.args)
    except BaseException as error:
        traceback.print_exc()
        words = " ".join(str(error).split())[:1000]
        if isinstance(error, rig.Wrong):
            return {"kind": "wrong", "detail": words}
        timed_out = isinstance(error, RuntimeError) and "Timed out waiting" in words
        return {"kind": "hang" if timed_out else "crash", "detail": f"{type(error).__name__}: {words}"}
    return {"kind": "right", "detail": str(value), "value": value}
