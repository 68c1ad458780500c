"""One drawn job's three runs, and the verdict on them."""

import contextlib
import dataclasses
import pkgutil
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from differential.recipe import Recipe, draw
from fsdp_compat import features, fsdp
from fsdp_compat.engine import settings
from fsdp_compat.selftest.rig.launcher import Job, Launcher, Outcome

PRELOAD = ("differential.rank", "transformers.models.bert.modeling_bert", "transformers.models.llava.modeling_llava")
for _package in (features, fsdp):
    PRELOAD += tuple(module.name for module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."))
MORE_TRAFFIC = 1.1
PADDING = 1.001  # each unit is padded to a multiple of the ranks, so another wrap differs by a few bytes
_WARNS_OF_RESULT = re.compile(r"FsdpCompatWarning: .*(computes with parameters\(\)|use_orig_params=True)")
_STOCK = {settings.DISABLE: "all"}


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
    def warns_of_result(self) -> bool:
        return bool(_WARNS_OF_RESULT.search(self.outcome.log))

    @property
    def is_refused(self) -> bool:
        return self.outcome.kind == "crash" and self.outcome.detail.startswith("FsdpCompatError")

    def most(self, gauge: str) -> int:
        return max(values[gauge] for values in self.outcome.values)


@dataclass(frozen=True)
class Trial:
    seed: int
    recipe: Recipe
    alone: Run
    stock: Run
    patched: Run
    stock_unrounded: Run | None = None  # run only where a job that rounds seems harmed

    @property
    def is_silently_wrong(self) -> bool:
        """With the import, it ends with a wrong result and no warning that says so."""
        return bool(self.patched.fault) and self.patched.outcome.right and not self.patched.warns_of_result

    @property
    def harm(self) -> str | None:
        stock, patched = self.stock, self.patched
        if self.alone.fault or stock.fault:
            is_loud = patched.outcome.kind == "crash" or patched.warns_of_result
            is_quieter = stock.outcome.kind == "crash" and patched.fault and not is_loud
            return f"stock crashes, and patched: {patched.fault}" if is_quieter and not self.alone.fault else None
        exact = self.stock_unrounded
        if exact and exact.outcome.right and exact.fault and (not patched.fault or patched.is_refused):
            return None  # rounding hid stock's fault
        if patched.fault:
            return f"right on stock, and patched: {patched.fault}"
        if "fsdp-config-keys" in patched.said:  # stock ignored the user's settings, so it ran another job
            return None
        if "gathers-to-generate" in self.recipe.habits:  # the user has asked for memory to be spent
            return None
        gathered, traffic = ([run.most(gauge) for run in (stock, patched)] for gauge in ("gathered", "traffic"))
        if gathered[1] > PADDING * gathered[0]:
            return f"{gathered[1]} bytes are gathered at once, and {gathered[0]} on stock"
        # A model that is now really sharded gathers more often, to hold less.
        if traffic[1] > MORE_TRAFFIC * traffic[0] and gathered[1] >= gathered[0]:
            return f"{traffic[1]} bytes go through collectives, and {traffic[0]} on stock"
        return None


def try_seed(launcher: Launcher, seed: int) -> Trial:
    recipe = draw(seed)
    with _runs_of(recipe, launcher) as run:
        switches = {settings.ENABLE: "gather-for-generate"} if "gathers-to-generate" in recipe.habits else {}
        # Stock's hangs are many, so they get less patience.
        trial = Trial(seed, recipe, run(1, _STOCK, 60), run(recipe.ranks, _STOCK, 6), run(recipe.ranks, switches, 20))
    if not (recipe.rounds and trial.harm and not trial.stock.fault):
        return trial
    with _runs_of(recipe.unrounded(), launcher) as run:
        run(1, _STOCK, 60)
        return dataclasses.replace(trial, stock_unrounded=run(recipe.ranks, _STOCK, 6))


@contextlib.contextmanager
def _runs_of(recipe: Recipe, launcher: Launcher) -> Iterator[Callable[[int, dict[str, str], float], Run]]:
    """The first run must be the one on one process."""

    def run(ranks: int, env: dict[str, str], patience: float) -> Run:
        arguments = dataclasses.asdict(recipe), f"{folder}/alone.pt"
        job = Job("differential.rank:run", arguments, ranks=ranks, env=env, timeout=90, collective_timeout=patience)
        return Run(launcher.run(dataclasses.replace(job, needs_device=recipe.sim and ranks > 1)))

    with tempfile.TemporaryDirectory() as folder:
        yield run
