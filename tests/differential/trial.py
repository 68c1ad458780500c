"""One drawn job's runs, and the verdict on them."""

import contextlib
import dataclasses
import pkgutil
import re
import tempfile
from dataclasses import dataclass
from typing import Any

from fsdp_compat import features, fsdp
from fsdp_compat.engine import settings
from fsdp_compat.rig.launcher import Job, Launcher, Outcome
from tests.differential.draw import draw, twin_of
from tests.differential.recipe import Recipe

PRELOAD = (
    "tests.differential.rank",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llava.modeling_llava",
)
for _package in (features, fsdp):
    PRELOAD += tuple(module.name for module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."))
MORE_TRAFFIC = 1.1
PADDING = 1.001  # each unit is padded to a multiple of the ranks, so another wrap differs by a few bytes
SMALL = 1024  # bytes, for the one collective that a settled step may add
_STOCK = {settings.DISABLE: "all"}
_RUN = "tests.differential.rank:run"


@dataclass(frozen=True)
class Run:
    outcome: Outcome

    @property
    def fault(self) -> str | None:
        if not self.outcome.right:
            return str(self.outcome)[:200]
        wrong = next((values["wrong"] for values in self.outcome.values if values.get("wrong")), {})
        return ", ".join(f"{part} off by {error:.2g}" for part, error in wrong.items()) or None

    @property
    def said(self) -> list[str]:
        """The patches that printed their line."""
        return re.findall(rf"^fsdp_compat: .*{settings.DISABLE}=(\S+)$", self.outcome.log, re.MULTILINE)

    @property
    def printed(self) -> list[str]:
        """All lines, advice and warnings of the import."""
        return re.findall(r"(?:^fsdp_compat|FsdpCompatWarning).*", self.outcome.log, re.MULTILINE)

    @property
    def is_refused(self) -> bool:
        return self.outcome.kind == "crash" and self.outcome.detail.startswith("FsdpCompatError")

    def most(self, gauge: str) -> int:
        return max(values[gauge] for values in self.outcome.values)

    def other_bits(self, other: "Run") -> str | None:
        """The values that some rank does not have bit for bit as in the other run."""
        pairs = [(a["bits"], b["bits"]) for a, b in zip(self.outcome.values, other.outcome.values, strict=True)]
        names = sorted({name for a, b in pairs for name in {*a, *b} if a.get(name) != b.get(name)})
        return f"{len(names)} values differ, such as {', '.join(names[:3])}" if names else None


@dataclass(frozen=True)
class Trial:
    seed: int
    recipe: Recipe
    alone: Run
    stock: Run
    patched: Run
    stock_unrounded: Run | None = None  # run only where a job that rounds seems harmed
    twin: Run | None = None  # patched, with other names or no source

    @property
    def is_silently_wrong(self) -> bool:
        """With the import, it runs to its end, with a wrong result."""
        return bool(self.patched.fault) and self.patched.outcome.right

    @property
    def harm(self) -> str | None:
        if self.alone.fault:
            return None
        return (self._quieter() if self.stock.fault else self._worse()) or self._noise() or self._guess()

    def _quieter(self) -> str | None:
        patched = self.patched
        is_quieter = self.stock.outcome.kind == "crash" and patched.fault and patched.outcome.kind != "crash"
        return f"stock crashes, and patched: {patched.fault}" if is_quieter else None

    def _worse(self) -> str | None:
        patched, exact = self.patched, self.stock_unrounded
        if self.may_hide_a_fault and exact and exact.outcome.right and exact.fault:
            return None  # rounding hid stock's fault
        if patched.fault:
            return f"right on stock, and patched: {patched.fault}"
        if not patched.said and (change := self._unannounced()):
            return f"no line is printed, and {change}"
        # Where stock ignored the user's settings, it ran another job.
        return None if "fsdp-config-keys" in patched.said else self._dearer()

    @property
    def may_hide_a_fault(self) -> bool:
        """The job rounds, and a patch says that it has met a fault."""
        patched = self.patched
        return self.recipe.rounds and (patched.is_refused or bool(patched.said and not patched.fault))

    def _unannounced(self) -> str | None:
        if bits := self.patched.other_bits(self.stock):
            return f"the bits are not stock's: {bits}"
        for stock, patched in zip(self.stock.outcome.values, self.patched.outcome.values, strict=True):
            if not self.recipe.fsdp and patched["cost"] != stock["cost"]:
                return f"a job without FSDP costs {patched['cost']}, and {stock['cost']} on stock"
            for before, after in zip(stock["settled"], patched["settled"], strict=True):
                more = {name: after[name] - before[name] for name in before}
                if more["collectives"] > 1 or more["bytes"] > SMALL or more["host syncs"] > 0:
                    return f"a settled step costs {after}, and {before} on stock"
        return None

    def _noise(self) -> str | None:
        printed = not self.recipe.fsdp and self.patched.printed
        return f"a job without FSDP prints: {printed[0]}" if printed else None

    def _guess(self) -> str | None:
        twin, patched = self.twin, self.patched
        if not twin or not (twin.outcome.right or patched.outcome.right):
            return None
        if twin.outcome.right != patched.outcome.right:
            return (
                f"the job gives {patched.fault or 'the right result'}, and its twin {twin.fault or 'the right result'}"
            )
        bits = twin.other_bits(patched)
        return bits and f"its twin has other bits: {bits}"

    def _dearer(self) -> str | None:
        stock, patched = self.stock, self.patched
        gathered, traffic = ([run.most(gauge) for run in (stock, patched)] for gauge in ("gathered", "traffic"))
        if gathered[1] > PADDING * gathered[0]:
            return f"{gathered[1]} bytes are gathered at once, and {gathered[0]} on stock"
        # A model that is now really sharded gathers more often, to hold less.
        if traffic[1] > MORE_TRAFFIC * traffic[0] and gathered[1] >= gathered[0]:
            return f"{traffic[1]} bytes go through collectives, and {traffic[0]} on stock"
        return None


def try_seed(launcher: Launcher, seed: int) -> Trial:
    recipe, twin = draw(seed), twin_of(seed)
    switches = {settings.ENABLE: "gather-for-generate"} if "gathers-to-generate" in recipe.habits else {}
    with Runs(launcher, recipe) as runs:
        trial = Trial(seed, recipe, runs.alone(), runs.stock(), runs.patched(switches))
        if twin:
            trial = dataclasses.replace(trial, twin=runs.patched(switches, twin=twin))
    if not (trial.may_hide_a_fault and trial.harm and not trial.stock.fault):
        return trial
    with Runs(launcher, recipe.unrounded()) as runs:
        runs.alone()
        return dataclasses.replace(trial, stock_unrounded=runs.stock())


class Runs(contextlib.AbstractContextManager["Runs"]):
    """The runs of one recipe. `alone` must come first."""

    def __init__(self, launcher: Launcher, recipe: Recipe) -> None:
        self.launcher, self.recipe, self.folder = launcher, recipe, tempfile.TemporaryDirectory()

    def alone(self) -> Run:
        return self._run(self.recipe, ranks=1, env=_STOCK)

    def stock(self) -> Run:
        return self._run(self.recipe, env=_STOCK, collective_timeout=6)  # its hangs are many, so they get less patience

    def patched(self, env: dict[str, str], twin: str = "none", function: str = _RUN) -> Run:
        return self._run(dataclasses.replace(self.recipe, twin=twin), function, env=env, collective_timeout=20)

    def _run(self, recipe: Recipe, function: str = _RUN, **options: Any) -> Run:
        ranks = options.pop("ranks", recipe.ranks)
        arguments = dataclasses.asdict(recipe), f"{self.folder.name}/alone.pt"
        job = Job(function, arguments, ranks=ranks, timeout=90, needs_device=recipe.sim and ranks > 1, **options)
        return Run(self.launcher.run(job))

    def __exit__(self, *exception: object) -> None:
        self.folder.cleanup()
