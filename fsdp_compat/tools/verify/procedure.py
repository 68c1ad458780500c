"""`verify` from start to end: it prepares the runs, has them judged, and finds the patches behind the verdict."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from fsdp_compat.engine import settings
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.rig.launcher import Job, Launcher
from fsdp_compat.tools.verify import attribution, launch_config, seal
from fsdp_compat.tools.verify.plan import Plan, Seal
from fsdp_compat.tools.verify.report import VerifyReport, percent
from fsdp_compat.tools.verify.runs import MAIN, Runner
from fsdp_compat.tools.verify.seal import relay
from fsdp_compat.tools.verify.trial import STOCK, Judgement, Trial

_SWITCHES = (settings.DISABLE, settings.ONLY, settings.ENABLE)
_LEAST_BYTES_A_RANK = 400 << 20


@contextlib.contextmanager
def launching() -> Iterator[Launcher]:
    """The libraries read the Hub's address as they are imported, so the relay lives as long as the launcher."""
    preload = (MAIN, f"{seal.__name__}.mirror")
    with relay.relaying() as env, Launcher(preload=preload, env=env) as launcher:
        yield launcher


def verify(words: list[str], options: argparse.Namespace, launcher: Launcher | None = None) -> VerifyReport:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="verify-", ignore_cleanup_errors=True))
        try:
            _check_memory(options.ranks)
            launcher = launcher or stack.enter_context(launching())
            plan = Plan(words, options.steps, options.shrink, os.getcwd(), saves=not options.no_resume)
            plan = replace(plan, seal=_seal(options), allows_network=options.allow_network, in_float32=options.float32)
            env = {key: value for key, value in os.environ.items() if key.startswith(("FSDP_", "ACCELERATE_"))}
            env |= _configured(launcher, options.config, options.ranks) if options.config else {}
            switches = {key: env.pop(key) for key in _SWITCHES if key in env}
            runner = Runner(launcher, Path(folder).resolve(), options.ranks, options.timeout, options.log)
            return _conclude(Trial(runner, plan, env, options.config), switches, options)
        except FsdpCompatError as error:
            return VerifyReport("could not tell", str(error), blame="set-up")


def _check_memory(ranks: int) -> None:
    if (most := psutil.virtual_memory().available // _LEAST_BYTES_A_RANK) < ranks:
        raise FsdpCompatError(
            f"this machine's free memory holds at most {most} ranks, not {ranks}: each is a process of its own. "
            "Two or three ranks show most faults."
        )


def _seal(options: argparse.Namespace) -> Seal:
    found, obstacles = seal.strongest()
    if found is Seal.NONE and not options.unsealed:
        raise FsdpCompatError(
            f"nothing here can keep the script from changing your files and reaching servers ({obstacles}). "
            "Use Linux 5.13 or later with user namespaces or Landlock, or pass --unsealed to take that risk."
        )
    return found


def _configured(launcher: Launcher, path: str, ranks: int) -> dict[str, str]:
    outcome = launcher.run(Job(launch_config.environment, (os.path.abspath(path), ranks), ranks=1))
    if not outcome.right:
        raise FsdpCompatError(f"{path} cannot be used: {outcome.detail.removeprefix('FsdpCompatError: ')}")
    return outcome.values[0]


def _conclude(trial: Trial, switches: dict[str, str], options: argparse.Namespace) -> VerifyReport:
    tried = (STOCK, "stock") if options.stock else (switches, "patched")
    judged = trial.judge(*tried)
    if judged.is_blurred:
        sharper = trial.in_float32()
        if (settled := sharper.judge(*tried)).report.status != 2:
            _note_settlement(settled.report, judged)
            trial, judged = sharper, settled
    report = judged.report
    if report.status == 2 or (report.status == 0 if options.stock else options.no_bisect):
        return report
    print(f"verify: the verdict is {report.verdict}; looking for the patches that matter", file=sys.stderr, flush=True)
    return (attribution.of_stock if options.stock else attribution.of_patched)(trial, judged, switches)


def _note_settlement(report: VerifyReport, blurred: Judgement) -> None:
    report.compared.append("in float32, since rounding in 16 bits left the verdict open")
    if report.verdict == "same":
        seen = [f"{one.name} was off by {percent(one.error)} there" for one in blurred.report.differences[:1]]
        report.not_checked.insert(0, ": ".join(["a small fault that only 16 bits have", *seen]))
