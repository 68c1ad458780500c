"""Run each patch's first case with one other patch off. Exits with 1 if one goes wrong and does not say what it needs.

Only the patches whose wrappers the job has called are left out, since the others cannot change it.
"""

import argparse
import dataclasses
import functools
import pkgutil
import re
import sys
from typing import Any

import fsdp_compat
from fsdp_compat.engine import settings, this_process
from fsdp_compat.engine.record import Wrap
from fsdp_compat.engine.registry import Registry, discover
from fsdp_compat.fsdp import tracking
from fsdp_compat.rig.launcher import Launcher
from fsdp_compat.scenarios.case import cases_of


def patches_called(job: str, *args: Any) -> list[str]:
    called: set[str] = set()

    def watched(patch_id: str, target: Any) -> Any:
        if not isinstance(target, Wrap):
            return target
        if target.subscribes:  # it shares its wrapper with other patches
            called.add(patch_id)
            return target

        @functools.wraps(target.wrapper)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            called.add(patch_id)
            return target.wrapper(*args, **kwargs)

        return dataclasses.replace(target, wrapper=wrapper)

    fsdp_compat.undo()
    patches = [dataclasses.replace(p, targets=tuple(watched(p.id, one) for one in p.targets)) for p in discover()]
    fsdp_compat._registry = this_process.registry = Registry(patches, tracking.BASE)
    fsdp_compat.apply()
    pkgutil.resolve_name(job)(*args)
    return sorted(called)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.matrix.leave_one_out", description=__doc__)
    parser.add_argument("ids", nargs="*", metavar="ID", help="only these patches' cases")
    silent = runs = 0
    with Launcher() as launcher:
        for status in fsdp_compat.status(*parser.parse_args().ids, load=True):
            case = next((case for case in cases_of(status.id) if case.runnable), None)
            if not case or status.state is fsdp_compat.State.NOT_NEEDED:
                continue
            job, name = case.patched(status.id), f"{case.job.__module__}:{case.job.__name__}"
            whole = launcher.run(
                dataclasses.replace(job, function=f"{__spec__.name}:patches_called", args=(name, *job.args))
            )
            if not whole.right:
                sys.exit(f"{status.id}:{case.name}: {whole}\n{whole.log}")
            others = sorted({other for called in whole.values for other in called} - {status.id})
            print(f"{status.id}:{case.name}, without each of {len(others)}", flush=True)
            for other in others:
                env = {**job.env, settings.DISABLE: f"{job.env[settings.DISABLE]},{other}"}
                outcome = launcher.run(dataclasses.replace(job, env=env, collective_timeout=15))
                runs += 1
                if not outcome.right:
                    is_said = re.search(rf"may not work: it needs (\S+,)?{other},", outcome.log)
                    silent += not is_said
                    print(f"    {other}: {'said' if is_said else 'NOT SAID'}: {str(outcome)[:150]}", flush=True)
    print(f"{runs} runs, of which {silent} went wrong without a word")
    return int(silent > 0)


if __name__ == "__main__":
    sys.exit(main())
