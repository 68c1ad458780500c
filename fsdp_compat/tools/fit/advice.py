"""Looks for the smallest changes that make a job fit. Each one that it lists has been run."""

import bisect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fsdp_compat.engine import settings
from fsdp_compat.engine.locate import module_exists
from fsdp_compat.rig.sim.hollow.ledger import Phase
from fsdp_compat.tools.fit.plan import FitPlan
from fsdp_compat.tools.fit.report import Change, Estimate

_STATE = ("weights", "gradients", "optimizer")


class Remedy(NamedTuple):
    words: str
    fields: dict[str, Any]  # of the plan. A dictionary among them adds to the plan's


class Lever(NamedTuple):
    parts: tuple[str, ...]  # those of the peak that it can lower
    steps: list[Remedy]  # the smallest first
    phase: Phase | None = None  # if it lowers only a peak that falls there


class Search:
    def __init__(
        self, plan: FitPlan, estimate: Estimate, capacity: int, run: Callable[[FitPlan, str], Estimate | None]
    ):
        """`run` gives None for a changed job that fails."""
        self._plan, self._estimate, self._capacity, self._run = plan, estimate, capacity, run
        self._levers = [lever for lever in _levers(plan, estimate) if lever.steps]
        self._tried: dict[str, Estimate | None] = {"": estimate}

    def changes(self) -> list[Change]:
        """Each that is enough alone, or else one set that is enough together."""
        if self._estimate.margin - self._estimate.bytes["peak"] >= self._capacity:  # too small for the margin alone
            return []
        excess = 1 - self._capacity / self._estimate.needed
        hopeful = [lever for lever in self._levers if _share(lever, self._estimate) >= excess]
        found = [self._smallest(lever.steps, []) for lever in hopeful if self._fits(lever.steps[-1:])]
        return [self._change(steps) for steps in found or self._together()]

    def _together(self) -> list[list[Remedy]]:
        """Pull the gentlest lever that bears on the peak, until the job fits. Then ease each off as far as it goes."""
        pulled: list[Lever] = []
        left, estimate = list(self._levers), self._estimate
        while estimate.needed > self._capacity:
            if not (lever := next((lever for lever in left if _share(lever, estimate) > 0.1), None)):
                return []
            left.remove(lever)
            if lower := self._with([each.steps[-1] for each in (*pulled, lever)]):
                pulled, estimate = [*pulled, lever], lower
        steps = [lever.steps[-1] for lever in pulled]
        for lever in reversed(pulled):
            others = [step for step in steps if step not in lever.steps]
            steps = others if self._fits(others) else self._smallest(lever.steps, others)
        return [steps]

    def _smallest(self, steps: list[Remedy], others: list[Remedy]) -> list[Remedy]:
        """The last of the steps is known to be enough."""
        at = bisect.bisect_left(steps, True, hi=len(steps) - 1, key=lambda step: self._fits([*others, step]))
        return [*others, steps[at]]

    def _fits(self, steps: list[Remedy]) -> bool:
        return bool((estimate := self._with(steps)) and estimate.needed <= self._capacity)

    def _with(self, steps: list[Remedy]) -> Estimate | None:
        if (words := ", ".join(sorted(step.words for step in steps))) not in self._tried:
            fields = dict(vars(self._plan))
            for name, value in (item for step in steps for item in step.fields.items()):
                fields[name] = fields[name] | value if isinstance(value, dict) else value
            self._tried[words] = self._run(FitPlan(**fields), words)
        return self._tried[words]

    def _change(self, steps: list[Remedy]) -> Change:
        estimate = self._with(steps)
        assert estimate
        return Change(sorted(step.words for step in steps), estimate.bytes["peak"], estimate.needed)


def _share(lever: Lever, estimate: Estimate) -> float:
    if lever.phase and lever.phase.value != estimate.when:
        return 0
    return sum(estimate.bytes[part] for part in lever.parts) / estimate.bytes["peak"]


def _levers(plan: FitPlan, estimate: Estimate) -> Iterator[Lever]:
    """First those that leave the result of training as it is."""

    def option(name: str, *values: Any) -> list[Remedy]:
        flag = f"--{name.replace('_', '-')}"
        return [Remedy(flag if value is True else f"{flag} {value}", {name: value}) for value in values]

    found = estimate.explain["settings"]
    has_mesh = any(name.startswith("PARALLELISM_") for name in plan.launch)  # it fixes the number of ranks
    if plan.stock:
        yield Lever(("peak",), [Remedy("import fsdp_compat", {"stock": False})])
    elif any(finding["id"] == "whole-gradients" for finding in estimate.explain["findings"]):
        enabled = f"{plan.switches.get(settings.ENABLE, '')},sharded-accumulation".lstrip(",")
        yield Lever(("peak",), [Remedy(f"{settings.ENABLE}={enabled}", {"switches": {settings.ENABLE: enabled}})])
    if plan.environment.get("FSDP_CPU_RAM_EFFICIENT_LOADING") != "true" and not plan.ram_efficient_loading:
        yield Lever(("weights",), option("ram_efficient_loading", True), Phase.WRAP)
    if found["activation_checkpointing"] == "False":
        yield Lever(("activations",), option("activation_checkpointing", True))
    if found.get("strategy", "FULL_SHARD") != "FULL_SHARD":
        both = dict.fromkeys(("FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD"), "FULL_SHARD")
        yield Lever((*_STATE, "gathered"), [Remedy("FULL_SHARD in the config", {"launch": both})])
    if found.get("reshard_after_forward") == "False":
        launch = {"FSDP_RESHARD_AFTER_FORWARD": "true"}
        yield Lever(("gathered",), [Remedy("fsdp_reshard_after_forward: true", {"launch": launch})])
    yield Lever(("activations",), option("batch_size", *range(plan.batch_size - 1, 0, -1)))
    if "True" not in found["cpu_offload"]:
        yield Lever(_STATE, option("offload", True))
    if not has_mesh:
        yield Lever(_STATE, option("ranks", *(plan.ranks << doublings for doublings in (1, 2, 3))))
    if module_exists("bitsandbytes") and estimate.optimizer.startswith("adamw_torch"):
        yield Lever(("optimizer",), option("optimizer", "adamw_bnb_8bit"))
    lengths = filter(None, (plan.sequence_length >> halvings for halvings in (1, 2, 3)))
    yield Lever(("activations",), option("sequence_length", *lengths))
    if module_exists("peft") and not plan.lora_rank:
        yield Lever(("peak",), option("lora_rank", 16))
    if module_exists("bitsandbytes") and plan.lora_rank and not plan.load_in_4bit:
        yield Lever(("weights", "gathered"), option("load_in_4bit", True))
