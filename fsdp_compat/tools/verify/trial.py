"""Which runs it takes to judge one sharded run, and what follows from them."""

import math
from dataclasses import dataclass, replace

from fsdp_compat.engine import settings
from fsdp_compat.tools.verify import comparison, coverage, findings, obstacles
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.records import Measures
from fsdp_compat.tools.verify.report import VerifyReport
from fsdp_compat.tools.verify.rounding import rounding_in
from fsdp_compat.tools.verify.runs import Run, Runner

STOCK = {settings.DISABLE: "all"}
_GUARDED = {"FSDP_COMPAT_GUARD": "1"}
_PARTS = "the sharded run parts from the unsharded one"
_NEAR, _MOST_PERTURBED = 5, 4
_BLURRED = 3  # a gap of less than this many times the tolerance may be rounding in 16 bits
_ONE_FLIP = 0.3  # how far one flipped choice may move a tensor, however fine the rounding
_RESUMED_ROUNDING = 1e-3  # it repeats the same arithmetic, but for kernels that add up in any order


@dataclass
class Judgement:
    report: VerifyReport
    run: Run
    is_blurred: bool = False  # float32 could settle it


class Trial:
    """Judges sharded runs of one script. The first of them leads, and the unsharded runs that follow it serve all."""

    def __init__(self, runner: Runner, plan: Plan, env: dict[str, str], config: str | None) -> None:
        self._runner, self._plan, self._env, self._config = runner, plan, env, config
        self._leader: Run | None = None
        self._control: Run | None = None  # the unsharded run, resumed
        self._references: list[Run] = []  # the unsharded run, and then the perturbed ones

    def in_float32(self) -> "Trial":
        return Trial(self._runner, replace(self._plan, in_float32=True), self._env, self._config)

    @property
    def is_led(self) -> bool:
        """Will the unsharded runs serve another sharded run? Not if they took the leader's own random weights."""
        is_random = any("random start" in run.facts for run in self._references)
        return bool(self._leader and not self._leader.failure and not is_random)

    def judge(self, switches: dict[str, str], label: str, asks_why: bool = True) -> Judgement:
        """Without `asks_why`, a run that fails is not tried unsharded."""
        env = self._env | switches | _GUARDED
        is_led = self.is_led
        follows = self._leader.plan.folder if self._leader and is_led else ""
        sharded = self._runner.run(f"sharded, {label}", replace(self._plan, follows=follows), env)
        if sharded.failure and not asks_why:
            return Judgement(findings.failure(sharded, "the sharded run"), sharded)
        # A sum over shards that the leader did not show changes what the unsharded run has to do.
        if not is_led or (self._leader and sharded.unequal_sums - self._leader.unequal_sums):
            self._leader, self._references = sharded, []
        unfit = obstacles.before_reference(sharded, self._config) or obstacles.find(sharded, self._reference(0))
        judged = Judgement(unfit, sharded) if unfit else self._compare(sharded)
        if judged.report.verdict == "same" and "checkpoint" in sharded.facts:
            judged.report = self._resume(sharded, env, judged.report)
        findings.describe_run(judged.report, sharded)
        return judged

    def is_right_until(self, step: int, switches: dict[str, str], label: str) -> bool:
        """Far quicker than a verdict: the run ends after that step."""
        assert self._leader
        plan = replace(self._plan, follows=self._leader.plan.folder, stops_after=step, saves=False)
        sharded = self._runner.run(f"sharded, {label}, to step {step}", plan, self._env | switches | _GUARDED)
        return not sharded.failure and not comparison.first_faults(self._gaps(sharded, step))

    def _run_unsharded(self, label: str, plan: Plan) -> Run:
        assert self._leader
        plan = replace(plan, follows=self._leader.plan.folder, is_sharded=False)
        run = self._runner.run(label, plan, self._env | STOCK | {"FSDP_COMPAT_GUARD": "0"})
        if run.failure == "crash" and "hid wrappers" in run.facts and not self._references and not self._leader.failure:
            self._plan = replace(self._plan, keeps_wrappers=True)
            return self._run_unsharded(f"{label}, with the script's wrappers", replace(plan, keeps_wrappers=True))
        return run

    def _reference(self, perturbed: int) -> Run:
        if perturbed == len(self._references):
            label = "unsharded" + ", to measure rounding" * bool(perturbed)
            self._references.append(self._run_unsharded(label, replace(self._plan, perturbed=perturbed)))
        return self._references[perturbed]

    def _gaps(self, sharded: Run, last_step: float = math.inf) -> list[comparison.Gap]:
        """A near miss gets more perturbed runs: rounding flips choices (routing, a ReLU), and one run may flip none."""
        rounding, unsharded = rounding_in(sharded.record), self._reference(0)
        while True:
            got, want, *perturbed = (run.measures_like(unsharded) for run in (sharded, *self._references))
            want = {at: one for at, one in want.items() if at.name.partition(": ")[0] not in sharded.saved.unreadable}
            found = [gap for gap in comparison.gaps(got, want, perturbed, rounding) if gap.point.step <= last_step]
            faults, runs = comparison.first_faults(found), len(perturbed)
            is_near_miss = bool(faults) and all(gap.error < max(_NEAR * gap.allowed, _ONE_FLIP) for gap in faults)
            if not (is_near_miss and runs < _MOST_PERTURBED if runs else faults or rounding > _RESUMED_ROUNDING):
                return found
            self._reference(runs + 1)

    def _compare(self, sharded: Run) -> Judgement:
        if sharded.failure and not obstacles.end_fails_alike(sharded, self._reference(0)):
            return Judgement(findings.failure(sharded, "the sharded run"), sharded)
        unsharded, found = self._reference(0), self._gaps(sharded)
        is_coarse = rounding_in(sharded.record) > _RESUMED_ROUNDING / 4 and not self._plan.in_float32
        report = findings.parting(found, sharded, unsharded, _PARTS) or findings.generated_otherwise(sharded, unsharded)
        if report and report.kind != "batch":
            report.compared = findings.compared(found, unsharded)
            faults = comparison.first_faults(found)
            is_near = bool(faults) and all(gap.error < _BLURRED * gap.allowed for gap in faults)
            return Judgement(report, sharded, is_coarse and is_near)
        if inconclusive := obstacles.in_comparison(report, found, sharded, unsharded):
            return Judgement(inconclusive, sharded, is_coarse and comparison.precision(found) >= 1)
        report = VerifyReport("same", f"on {sharded.ranks} ranks the script trains as it does unsharded.")
        report.compared, report.not_checked = findings.compared(found, unsharded), coverage.gaps_in(sharded, unsharded)
        return Judgement(report, sharded)

    def _resume(self, sharded: Run, env: dict[str, str], same: VerifyReport) -> VerifyReport:
        step, unsharded = sharded.facts["checkpoint"], self._reference(0)
        plan = replace(self._plan, stops_after=step + 1)
        resumed = self._runner.run("sharded, resumed", replace(plan, resumes=sharded.plan.folder), env)
        sharded.patches.update(resumed.patches)
        report = _after_resume(resumed, sharded, step)
        if report is None:
            same.compared.append(f"a resume after step {step}")
            return same
        if not self._control or self._control.plan.resumes != unsharded.plan.folder:
            self._control = self._run_unsharded("unsharded, resumed", replace(plan, resumes=unsharded.plan.folder))
        control = self._control
        if control.failure or _after_resume(resumed, sharded, step, (control, unsharded)) is None:
            same.warnings.append("The job does not resume exactly, and unsharded it does not either.")
            same.not_checked.insert(0, "a resume")
            return same
        return replace(report, compared=same.compared)


def _after_resume(resumed: Run, whole: Run, step: int, control: tuple[Run, Run] | None = None) -> VerifyReport | None:
    """`control` is the same pair unsharded, whose difference is no fault of FSDP's."""
    if resumed.failure:
        return findings.failure(resumed, f"resumed from its checkpoint of step {step}, the sharded run")
    kinds = ("batch", "loss", "backward", "gradient", "weight")
    want = {point: one for point, one in whole.measures.items() if point.kind in kinds and 0 <= point.step - step <= 1}
    drifted: Measures = {}
    if control:
        for point, one in want.items():
            after, before = (run.measures.get(point) for run in control or ())
            if after and before and after.shape == before.shape == one.shape:
                drifted[point] = one._replace(numbers=one.numbers + after.numbers - before.numbers)
    found = comparison.gaps(resumed.measures, want, [drifted], _RESUMED_ROUNDING, since=step)
    subject = f"resumed from its checkpoint of step {step}, the sharded run parts from the uninterrupted one"
    report = findings.parting([gap for gap in found if gap.point.step > step], resumed, whole, subject)
    cause = (
        "optimizer's state" if report and report.kind == "weight" else "weights, the data's order or the random state"
    )
    return report and replace(report, hints=[f"The checkpoint does not bring back the {cause}."])
