"""A scenario's cases, and the catalog that finds them."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from fsdp_compat import scenarios
from fsdp_compat.engine import settings, versions
from fsdp_compat.engine.versions import Range, Ranges
from fsdp_compat.rig.launcher import Job, why_unavailable

# Values for `Case.needs`; combine them with `|`.
FSDP2 = {"torch": Range("2.6")}
FSDP2_ACCELERATE = FSDP2 | {"accelerate": Range("1.6")}
FSDP2_TRAINER = FSDP2_ACCELERATE | {"transformers": Range("4.52")}
PEFT = {"peft": Range()}
BF16 = {"torch": Range("2.2")}  # gloo could not send it before

# Values for `Case.fails_with`.
COLLECTIVES_DIFFER = r"^hang|op\.preamble\.length"  # gloo aborts where the sizes differ
READS_SHARD = "must be 2-D|must be a matrix|size mismatch|storage of size 0|data is not allocated|got mixed"


@dataclass(frozen=True)
class Case:
    """A job that goes wrong without its patch and is right with it."""

    job: Callable[..., str]
    args: tuple[Any, ...] = ()
    _: KW_ONLY
    fails_with: str  # a regular expression that finds the fault in the outcome without the patch
    proven_on: tuple[str, ...]  # the stacks on which the tests demand that failure
    needs: Ranges = field(default_factory=dict)  # what the job needs in order to run at all
    ranks: int = 2
    env: Mapping[str, str] = field(default_factory=dict)
    also_without: tuple[str, ...] = ()  # other patches that would hide the fault; off on both sides
    hangs: bool = False  # without the patch, give up on a collective after a few seconds
    needs_device: bool = False  # the fault shows only where host and device are different places
    not_with: Mapping[str, str] = field(default_factory=dict)  # the variants that make no sense for the job, and why

    @property
    def name(self) -> str:
        ranks = [] if self.ranks == 2 else [f"{self.ranks}ranks"]
        return "-".join([self.job.__name__, *map(str, self.args), *ranks])

    @property
    def runnable(self) -> bool:
        return versions.matches(**self.needs) and not (self.needs_device and why_unavailable("sim"))

    def patched(self, patch_id: str) -> Job:
        """The job with every default patch on, and this one even if it is opt-in."""
        env = {**self.env, settings.ENABLE: patch_id, settings.DISABLE: ",".join(self.also_without)}
        return Job(self.job, self.args, ranks=self.ranks, env=env, needs_device=self.needs_device)

    def without(self, patch_id: str) -> Job:
        """The job with that patch off; "all" gives the stock libraries."""
        env = {**self.env, settings.DISABLE: ",".join([patch_id, *self.also_without])}
        patience, limit = (4, 45) if self.hangs else (Job.collective_timeout, Job.timeout)
        return replace(self.patched(patch_id), env=env, collective_timeout=patience, timeout=limit)


def scenario_modules() -> dict[str, str]:
    """Patch id -> module. A scenario has its patch file's group and name."""
    found = pkgutil.walk_packages(scenarios.__path__, f"{scenarios.__name__}.")
    names = [module.name for module in found if not module.ispkg and module.name.count(".") == 3]
    return {settings.canonical(name.rpartition(".")[2]): name for name in names}


def cases_of(patch_id: str) -> list[Case]:
    """Imports the scenario, and so torch."""
    return list(importlib.import_module(scenario_modules()[patch_id]).CASES)
