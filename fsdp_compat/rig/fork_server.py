"""The launcher's server: reads one job a line, forks its ranks, and answers with the outcome."""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from fsdp_compat.rig import worker
from fsdp_compat.rig.launcher import Job, Outcome
from fsdp_compat.rig.sim import build

PRELOAD = (
    "torch._dynamo",  # first, since it keeps the functions that the next module stands in for
    "fsdp_compat.rig.gpu_server",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
    "transformers.trainer_seq2seq",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
    "peft",
    "torchao.optim",
    "diffusers.models.unets",
    "sentence_transformers",
    "fsdp_compat.scenarios.jobs",
    "fsdp_compat.scenarios.reference",
)
GRACE_SECONDS = 0.5  # after one rank fails, how long the others get to say why
LOST_PEER = ("by peer", "Broken pipe", "Connection closed")

Report = dict[str, Any]


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name in (*PRELOAD, *sys.argv[1:]):
        with contextlib.suppress(Exception):  # a job that needs the module will say why it cannot have it
            importlib.import_module(name)
    gc.freeze()  # else each rank's first collection copies the whole heap
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for line in sys.stdin:
        with tempfile.TemporaryDirectory(prefix="fsdp_compat-", ignore_cleanup_errors=True) as folder:
            job = Job(**json.loads(line))
            outcome = (run_sealed if job.seal else run)(job, Path(folder))
        print(json.dumps(vars(outcome)), file=replies, flush=True)
    os._exit(0)


def run_sealed(job: Job, folder: Path) -> Outcome:
    """A seal cannot be taken off again, so the ranks get a parent of their own."""
    result = folder / "outcome.json"
    if not (parent := os.fork()):
        try:
            pkgutil.resolve_name(job.seal)(folder, *job.args)
            result.write_text(json.dumps(vars(run(job, folder))))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.waitpid(parent, 0)
    return Outcome(**json.loads(result.read_text()))


def run(job: Job, folder: Path) -> Outcome:
    if job.backend == "sim":
        build.library()  # outside the job's time limit
    began, pids = time.monotonic(), []
    try:
        for number in range(job.ranks):
            if not (pid := os.fork()):
                worker.main(job, number, folder)
            pids.append(pid)
        reports = wait(pids, folder, began + job.timeout)
    finally:
        for pid in pids:
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
    logs = {path.stem: path.read_text(errors="replace") for path in sorted(folder.glob("rank*.log"))}
    silent = {"kind": "hang", "detail": f"still running after {job.timeout:.0f} s", "silent": True}
    ordered = [reports.get(number, silent) for number in range(job.ranks)]
    cause = max(ordered, key=blame)
    return Outcome(
        kind=cause["kind"],
        detail=cause["detail"],
        values=[report.get("value") for report in ordered],
        log="".join(f"--- {name}\n{text}\n" for name, text in logs.items() if text),
        seconds=time.monotonic() - began,
        backend=job.backend,
        is_varied=any(report.get("is_varied") for report in ordered),
    )


def wait(pids: list[int], folder: Path, deadline: float) -> dict[int, Report]:
    """Each rank's report, as far as they come in time."""
    reports: dict[int, Report] = {}
    while len(reports) < len(pids) and time.monotonic() < deadline:
        if select.select([sys.stdin], [], [], 0.01)[0]:
            sys.exit("the launcher has gone")
        for number, pid in enumerate(pids):
            if number not in reports and (report := read_report(pid, folder / f"rank{number}")):
                reports[number] = report
                if report["kind"] != "right":
                    patience = 10 if lost_peer(report) else 1
                    deadline = min(deadline, time.monotonic() + patience * GRACE_SECONDS)
    return reports


def read_report(pid: int, stem: Path) -> Report | None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    if stem.with_suffix(".json").exists():
        return json.loads(stem.with_suffix(".json").read_text())
    if not ended:
        return None
    last_words = " ".join(stem.with_suffix(".log").read_text(errors="replace").split())[-400:]
    return {"kind": "crash", "detail": f"a rank died with status {os.waitstatus_to_exitcode(status)}: {last_words}"}


def lost_peer(report: Report) -> bool:
    return any(words in report["detail"] for words in LOST_PEER)


def blame(report: Report) -> tuple[bool, ...]:
    """Sorts the cause of a failure above the ranks that only lost a peer, or waited for one."""
    return report["kind"] != "right", "silent" not in report, not lost_peer(report), report["kind"] != "hang"
