"""Starts one run of the script, shows its progress, and ends it if it hangs."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import shutil
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdp_compat.rig.launcher import Job, Launcher, Outcome
from fsdp_compat.tools.verify import saved_files, seal
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.records import Measures, Record
from fsdp_compat.tools.verify.seal import caches

MAIN = "fsdp_compat.tools.verify.rank.main"
_PATIENCE = {"gloo": 10, "nccl": 60}  # seconds for which every rank has to wait in one place


@dataclass
class Run:
    plan: Plan
    ranks: int
    outcome: Outcome
    places: list[str]  # where each rank was last
    has_hung: bool
    saved: saved_files.Saved = dataclasses.field(default_factory=saved_files.Saved)

    @functools.cached_property
    def record(self) -> Record:
        return Record(self.plan.folder, self.ranks)

    @functools.cached_property
    def facts(self) -> dict[str, Any]:
        return self.record.merged("facts")

    @functools.cached_property
    def measures(self) -> Measures:
        return self.record.measures()

    def measures_like(self, other: "Run") -> Measures:
        """With the saved tensors too, under the names that their files have in the other run."""
        return self.measures | self.saved.measures(other.saved)

    @functools.cached_property
    def unequal_sums(self) -> set[Any]:
        """The script's own all-reduces whose terms differ between ranks, as shards' parts do."""
        return {key for key in self.record.merged("sums") if len(set(self.record.of_ranks("sums", key))) > 1}

    @functools.cached_property
    def patches(self) -> dict[str, str]:
        return self.record.merged("patches")

    @property
    def is_out_of_time(self) -> bool:
        return self.outcome.kind == "hang" and not self.has_hung

    @property
    def failure(self) -> str | None:
        """A rank that was stopped in a long evaluation may leave the others waiting."""
        if self.outcome.right or (self.has_hung and "stopped" in self.facts):
            return None
        return "hang" if self.has_hung or self.is_out_of_time or "GuardError" in self.outcome.detail else "crash"


class Runner:
    def __init__(self, launcher: Launcher, folder: Path, ranks: int, timeout: float, shows_log: bool) -> None:
        self._launcher, self._folder, self.ranks = launcher, folder, ranks
        self._timeout, self._shows_log = timeout, shows_log
        self._numbers = itertools.count()

    def run(self, label: str, plan: Plan, env: dict[str, str]) -> Run:
        folder = self._folder / str(next(self._numbers))
        (folder / "tmp").mkdir(parents=True)
        plan = dataclasses.replace(plan, folder=str(folder))
        plan.start_mark.touch()
        label += ", in float32" * plan.in_float32
        env = env | {"FSDP_COMPAT_GUARD_TIMEOUT": str(self._timeout)}
        monitor = _Monitor(label, folder, self.ranks, _PATIENCE[self._launcher.backend])
        monitor.start()
        try:
            job = Job(f"{MAIN}:run", (vars(plan),), ranks=self.ranks, env=env, timeout=self._timeout)
            outcome = self._launcher.run(dataclasses.replace(job, seal=f"{seal.__name__}:enter"))
        finally:
            monitor.done.set()
            monitor.join()
        print(outcome.log * self._shows_log, end="", file=sys.stderr)
        run = Run(plan, self.ranks, outcome, [], monitor.has_hung)
        caches.keep(plan)
        run.saved = run.saved if plan.resumes else saved_files.read(plan, run.record, self.ranks)
        shutil.rmtree(plan.files, ignore_errors=True)
        failed, beats = run.record.merged("failed"), monitor.beats
        for rank in range(self.ranks):
            beat = beats.get(rank, {"ended": False, "where": "starting"})
            run.places.append(failed.get(rank) or ("at the script's end" if beat["ended"] else beat["where"]))
        return run


class _Monitor(threading.Thread):
    def __init__(self, label: str, folder: Path, ranks: int, patience: float) -> None:
        super().__init__(daemon=True)
        self.done, self.has_hung = threading.Event(), False
        self.beats: dict[int, dict[str, Any]] = {}
        self._label, self._folder, self._ranks, self._patience = label, folder, ranks, patience

    def run(self) -> None:
        print(f"verify: {self._label}", file=sys.stderr, flush=True)
        began = shown = time.monotonic()
        while not self.done.wait(0.2) and not self.has_hung:
            for rank in range(self._ranks):
                with contextlib.suppress(FileNotFoundError):
                    self.beats[rank] = json.loads(Path(self._folder, f"rank{rank}.beat").read_text())
            if 0 in self.beats and (now := time.monotonic()) - shown > 15:
                shown, steps, where = now, self.beats[0]["steps"], self.beats[0]["where"]
                print(f"verify:   {now - began:.0f} s, steps done: {steps}, at {where}", file=sys.stderr, flush=True)
            running = [beat for beat in self.beats.values() if not beat["ended"]]
            if len(self.beats) == self._ranks and running and all(beat["waited"] > self._patience for beat in running):
                self.has_hung = True
                for beat in running:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(beat["pid"], signal.SIGKILL)
