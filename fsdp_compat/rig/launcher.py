"""Runs functions on real ranks of this machine. The libraries are imported once, in a server that forks each rank."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from fsdp_compat import rig
from fsdp_compat.engine import settings
from fsdp_compat.engine.errors import FsdpCompatError

BACKENDS = ("gloo", "sim", "nccl")
VARIANTS = ("offload", "fp16", "meta")
# Unlike `-m`, it lets nothing in the working folder hide a library.
_SERVE = f"import sys; sys.path[:] = filter(None, sys.path); import {__package__}.fork_server as s; s.serve()"


def why_unavailable(backend: str) -> str | None:
    if backend == "nccl" and not rig.has_gpu():
        return "torch finds no GPU on this machine"
    if backend == "sim":
        from fsdp_compat.rig.sim import build  # it imports torch

        return build.why_unavailable()
    return None


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any] | str  # at the top level of an importable module, or "module:name"
    args: tuple[Any, ...] = ()  # these and the function's result travel as JSON
    _: KW_ONLY
    ranks: int = 2
    nodes: int = 1  # how many machines the ranks' environment claims
    env: Mapping[str, str] = field(default_factory=dict)  # set before the patches are applied
    timeout: float = 180
    collective_timeout: float = 60
    scratch: str | None = None  # a folder that outlives the job; by default a temporary one
    needs_device: bool = False  # in place of CPU ranks, take the simulated accelerator
    backend: str = ""  # the launcher fills it in
    seal: str = ""  # "module:name" of a function that confines the ranks' parent. It gets the job's folder and `args`
    variant: str | None = None  # one of VARIANTS, which `scenarios.variants` adds to the job


@dataclass(frozen=True)
class Outcome:
    kind: Literal["right", "wrong", "crash", "hang"]
    detail: str  # rank 0's result, or what went wrong
    values: list[Any]  # each rank's result
    log: str  # all that the ranks printed, tracebacks included
    seconds: float
    backend: str
    is_varied: bool = False  # False too if the job has no place for its variant

    @property
    def right(self) -> bool:
        return self.kind == "right"

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Launcher(contextlib.AbstractContextManager["Launcher"]):
    """Use as a context manager: leaving it, or the death of this process, ends the server and its ranks."""

    def __init__(self, backend: str | None = None, preload: Sequence[str] = (), env: Mapping[str, str] = {}) -> None:
        """By default the ranks take the GPUs, if there are any. `preload` names more modules to import for all jobs,
        and `env` more variables to set before that."""
        self.backend = backend or rig.backend()
        if reason := why_unavailable(self.backend):
            raise FsdpCompatError(reason)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("FSDP_", "ACCELERATE_"))}
        env = inherited | dict(env)
        env |= {
            settings.DISABLE: "all",  # each rank applies what its job asks for
            "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking CUDA itself would make it unusable after a fork
            "TOKENIZERS_PARALLELISM": "false",
            "TRANSFORMERS_VERBOSITY": "error",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        if self.backend != "nccl":
            env["CUDA_VISIBLE_DEVICES"] = ""
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed in `close`)
        self._server = subprocess.Popen(
            [sys.executable, "-c", _SERVE, *preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            env=env,
            start_new_session=True,  # Ctrl-C reaches this process alone, which then closes the server
        )

    def run(self, job: Job) -> Outcome:
        assert self._server.stdin and self._server.stdout
        function = (
            job.function if isinstance(job.function, str) else f"{job.function.__module__}:{job.function.__name__}"
        )
        backend = "sim" if job.needs_device and self.backend == "gloo" else self.backend
        request = vars(dataclasses.replace(job, function=function, env=dict(job.env), backend=backend))
        with contextlib.suppress(BrokenPipeError):  # reported below, with the server's own words
            print(json.dumps(request), file=self._server.stdin, flush=True)
        reply = self._server.stdout.readline()
        if not reply:
            self._errors.seek(0)
            raise FsdpCompatError(f"the process that starts the ranks has died:\n{self._errors.read()[-3000:]}")
        return Outcome(**json.loads(reply))

    def close(self) -> None:
        self._server.terminate()
        with contextlib.suppress(BrokenPipeError):
            self._server.communicate()
        self._server.wait()
        self._errors.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
