"""Puts into words what runs show: where they part, how one failed, and how the model was sharded."""

from typing import Any

import numpy as np

from fsdp_compat.tools.explain.result import number
from fsdp_compat.tools.verify.comparison import MISSING, STALLED, Gap, first_faults, precision
from fsdp_compat.tools.verify.plan import Seal
from fsdp_compat.tools.verify.records import Point
from fsdp_compat.tools.verify.report import Difference, VerifyReport, percent
from fsdp_compat.tools.verify.runs import Run
from fsdp_compat.tools.verify.sketches import size

_NOUNS = {
    "batch": "inputs",
    "loss": "losses",
    "gradient": "gradients",
    "weight": "weights",
    "edited": "weights",
    "output": "outputs without gradients",
    "scores": "scores in generate",
    "saved": "saved tensors",
}
_NOT_FAULTS = ("whole-gradients", "large-unit")  # of explain's findings: they depend on the real model's size


def parting(found: list[Gap], run: Run, reference: Run, subject: str) -> VerifyReport | None:
    if not (faults := first_faults(found)):
        return None
    step, kind, _ = faults[0].point
    count = sum(gap.point[:2] == (step, kind) for gap in found)
    when = f"{'in' if kind in ('batch', 'loss', 'gradient') else 'after'} step {step}" if step else "before step 1"
    reason = f"{subject} {f'{when}, ' * (kind != 'saved')}in {len(faults)} of {count} {_NOUNS[kind]}:"
    differences = [Difference(gap.point.name, gap.remark, gap.error, gap.allowed) for gap in faults]
    hints = _hints(found, faults[0], run.record.merged("lines"))
    if kind != "saved" and (edited := _edited(reference, step - (kind in ("loss", "gradient")))):
        hints.append(f"Between the steps the script edits {_some(edited)}.")
    if kind != "saved" and (edited := _edited_in_pass(reference, step)):
        hints.append(f"Before the backward pass the script edits {_some(edited)}, which may not reach the shards.")
    hints += [f"{name} cannot be read: {error}" for name, error in run.saved.damaged.items() if kind == "saved"]
    step = run.facts.get("steps", 0) if kind == "saved" else step
    return VerifyReport("different", reason, step, kind.replace("edited", "weight"), differences, hints)


def _edited(run: Run, step: int) -> list[str]:
    """The weights that changed after that step and before the next."""
    later = {point.name: one for point, one in run.measures.items() if point[:2] == (step, "edited")}
    before = {name: run.measures.get(Point(step, "weight", name), one) for name, one in later.items()}
    return [name for name, one in later.items() if not np.array_equal(one.numbers, before[name].numbers)]


def _edited_in_pass(run: Run, step: int) -> list[str]:
    """The weights that changed between the start of a forward pass and the backward pass, up to that step."""
    edited: dict[str, None] = {}
    for point, used in run.measures.items():
        if point.kind == "used" and point.step <= step:
            earlier = (Point(point.step - 1, kind, point.name) for kind in ("edited", "weight"))
            before = next((run.measures[at] for at in earlier if at in run.measures), used)
            if not np.array_equal(used.numbers, before.numbers):
                edited[point.name] = None
    return list(edited)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _hints(found: list[Gap], worst: Gap, lines: dict[Any, str]) -> list[str]:
    step, kind, _ = worst.point
    hints, backward, at_step = [], lines.get((step, "backward")), lines.get((step, "gradient"))
    early = [gap for gap in found if gap.point[:2] == (step, "backward")]
    is_right_early = bool(early) and not any(gap.is_fault for gap in early)
    if kind == "gradient" and is_right_early and worst.remark == MISSING:
        hints.append(f"The optimizer that steps at {at_step} does not have them. Was it made before the sharding?")
    elif kind == "gradient" and is_right_early:
        between = f"Look between {backward} and {at_step}" if backward != at_step else "Look between the two"
        hints.append(f"They are right after the backward pass, and wrong at the step. {between}: at clipping, say.")
    elif kind == "gradient":
        hints.append(f"They are wrong already after the backward pass at {backward}.")
    elif kind == "weight" and step and worst.remark != STALLED:
        hints.append(f"The gradients were right. Look at the optimizer that steps at {at_step}, and at its groups.")
    elif kind == "edited":
        hints.append(f"They are right after the step at {at_step}, and wrong at {lines.get((step, kind))}.")
    elif kind == "loss":
        hints.append(f"Their backward pass is at {lines.get((step, 'loss'))}.")
        if gradients := first_faults([gap for gap in found if gap.point[:2] == (step, "gradient")]):
            hints.append(f"The gradients differ too, most of all {_some([gap.point.name for gap in gradients])}.")
    if buffers := [gap.point.name for gap in found if gap.point.kind == "buffer" and gap.is_fault]:
        hints.append(f"The buffer {buffers[0]} differs from the start.")
    return hints


def generated_otherwise(sharded: Run, unsharded: Run) -> VerifyReport | None:
    """Tokens that differ are judged by their scores. This finds texts that end early or go on."""
    ours = sharded.record.merged("generated")
    for (step, call), want in unsharded.record.merged("generated").items():
        got = ours.get((step, call), want)
        if len(got[0]) != len(want[0]) and all(a[: len(b)] == b[: len(a)] for a, b in zip(got, want, strict=False)):
            reason = f"generate ({call}) gives {len(got[0])} tokens, and {len(want[0])} unsharded."
            return VerifyReport("different", reason, step, "generated")
    return None


def failure(run: Run, subject: str) -> VerifyReport:
    assert run.failure
    when = " while it saves a checkpoint" if run.record.of_ranks("facts", "saving") == [True] * run.ranks else ""
    when += f" after step {steps}" if (steps := run.facts.get("steps")) else " before its first step"
    if run.is_out_of_time:
        return VerifyReport("hang", f"{subject} is {run.outcome.detail}{when}. See --timeout.", places=run.places)
    how = "hangs" if run.failure == "hang" else "crashes"
    error = "" if run.has_hung else f" {run.outcome.detail}"
    if error.removeprefix(" SystemExit: ").isdigit():  # as argparse ends, after it has printed why
        printed = run.outcome.log.partition("Traceback (most recent call last)")[0]
        error += f", after printing: {printed.strip().rpartition(chr(10))[2]}"
    hints = _calls_apart(run) if run.failure == "hang" else []
    return VerifyReport(run.failure, f"{subject} {how}{when}.{error}", steps or 0, hints=hints, places=run.places)


def _calls_apart(run: Run) -> list[str]:
    """Collectives of one size pair up whatever their purpose, so the ranks may stop long after they parted."""
    for call in run.record.merged("calls"):
        if len(set(lines := run.record.of_ranks("calls", call))) > 1:
            return [f"Call {call} of the model is not the same on all ranks: {', '.join(dict.fromkeys(lines))}."]
    return []


def compared(found: list[Gap], unsharded: Run) -> list[str]:
    steps = unsharded.facts["steps"]
    counts = {kind: len({gap.point.name for gap in found if gap.point.kind == kind}) for kind in _NOUNS}
    within = f", gradients to within {percent(allowed)}" if (allowed := precision(found)) else ""
    extras = [f"{counts[kind]} {_NOUNS[kind]}" for kind in ("output", "scores", "saved") if counts[kind]]
    extras += ["from the random weights that the sharded run drew"] * ("random start" in unsharded.facts)
    return [f"{steps} step{'s' * (steps > 1)} of {counts['weight']} tensors{within}", *extras]


def describe_run(report: VerifyReport, run: Run) -> None:
    report.patches, report.stood_in = run.patches, list(run.record.merged("stood in"))
    for model in run.record.of_rank(0, "sharding").values():
        rows = sorted(model.units, key=lambda row: -row.count * row.parameters)
        kinds = ", ".join(f"{row.count} {row.kind} of {number(row.parameters)}" for row in rows[:3])
        whole = f"{model.model} ({number(model.parameters)}), FSDP{model.fsdp} on {model.ranks} ranks"
        report.sharding.append(
            f"{whole}, in {model.settings['compute_dtype']}. Units: {kinds}{', ...' * (len(rows) > 3)}"
        )
        report.warnings += [finding.problem for finding in model.findings if finding.id not in _NOT_FAULTS]
    if still := _never_moved(run):
        report.warnings.insert(0, f"Trainable, and never moved: {_some(still)}")
    if _share_batches(run):
        report.warnings.append("All ranks train on the same batches.")
    if blank := list(run.record.merged("blank")):
        report.warnings.insert(0, f"Never initialised after to_empty, and zero here: {_some(blank)}")
    if run.plan.seal == Seal.NONE:
        report.warnings.insert(0, "The runs were not sealed: native code and other processes may have changed files.")


def _share_batches(run: Run) -> bool:
    inputs = []
    for rank in range(run.ranks):
        measures = run.record.of_rank(rank, "measures")
        inputs.append([one.numbers.tolist() for point, one in measures.items() if point.kind == "batch"])
    return run.ranks > 1 and bool(inputs[0]) and all(own == inputs[0] for own in inputs)


def _never_moved(run: Run) -> list[str]:
    history: dict[str, list[Any]] = {name: [] for name in run.record.merged("trainable")}
    for point, sketch in run.measures.items():
        if point.kind == "weight" and point.name in history:
            history[point.name].append(sketch.numbers)
    is_still = {name: not any(size(later - seen[0]) for later in seen) for name, seen in history.items()}
    return [name for name, still in is_still.items() if still and run.facts.get("steps")]
