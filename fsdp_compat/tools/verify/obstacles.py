"""What keeps `verify` from a verdict, and whose fault that is."""

import re
from dataclasses import replace

from fsdp_compat.tools.verify import comparison, findings, launch_config
from fsdp_compat.tools.verify.plan import Seal
from fsdp_compat.tools.verify.report import VerifyReport
from fsdp_compat.tools.verify.runs import Run
from fsdp_compat.tools.verify.sketches import NOT_FINITE, size

_NO_GPU = re.compile(
    r"NVIDIA driver|CUDA GPUs|with CUDA enabled|CUDA error|CUDA runtime|libcuda|'CPU' backend|[Tt]riton"
)
_REFUSED_WRITE = re.compile(r"Read-only file system|Value too large for defined|cross-device link|resource busy")
_DENIED = re.compile(r"Permission denied|readonly database|cannot be opened")


def _undecided(reason: str, blame: str) -> VerifyReport:
    return VerifyReport("could not tell", reason, blame=blame)


def before_reference(sharded: Run, config: str | None) -> VerifyReport | None:
    """What the sharded run shows by itself."""
    if sharded.failure:
        cause = _own_cause(sharded)
        return _failed(sharded, "the sharded run", *cause) if cause and "steps" not in sharded.facts else None
    if "sharded" in sharded.facts:
        return None
    way_out = "If a launcher turns FSDP on, pass its accelerate config file with --config."
    if config and (kind := launch_config.read(config)["distributed_type"]) != "FSDP":
        way_out = f"{config} is not for FSDP: its distributed_type is {kind}."
    return _undecided(f"the script shards no model. {way_out}", "set-up")


def end_fails_alike(sharded: Run, unsharded: Run) -> bool:
    """Then the steps before it can still be compared."""
    has_trained = unsharded.facts.get("steps", 0) == sharded.facts.get("steps", 0) >= sharded.plan.steps
    return bool(unsharded.failure) and has_trained and sharded.failure in (None, unsharded.failure)


def find(sharded: Run, unsharded: Run) -> VerifyReport | None:
    """Why there is nothing to compare, if so."""
    if "tensor parallel" in unsharded.facts:
        reason = "the script has context parallelism, or tensor parallelism that it applies itself."
        return _undecided(f"{reason} Verify it without.", "verify")
    if unsharded.failure and not end_fails_alike(sharded, unsharded):
        return _unsharded_failure(sharded, unsharded)
    if sharded.failure and not unsharded.failure and (cause := _own_cause(sharded)):
        return _failed(sharded, "the sharded run", *cause)
    if not sharded.failure and not unsharded.facts.get("steps"):
        return _undecided("the script ends before any optimizer has stepped after a backward pass.", "script")
    losses = (sketch for point, sketch in unsharded.measures.items() if point.kind == "loss")
    if any(size(loss.numbers) >= NOT_FINITE for loss in losses):
        return _undecided("the loss is not finite, unsharded too.", "script")
    return None


def in_comparison(
    parting: VerifyReport | None, found: list[comparison.Gap], sharded: Run, unsharded: Run
) -> VerifyReport | None:
    """Why runs that agree, or that part at a batch, prove nothing."""
    if parting:
        way_out = "Seed what draws them, or verify fewer steps."
        return _undecided(f"the runs saw other batches in step {parting.step}. {way_out}", "script")
    gradients = [sketch for point, sketch in unsharded.measures.items() if point.kind == "gradient"]
    if not gradients:
        return _undecided("no optimizer holds a parameter of the sharded model, unsharded either.", "script")
    if not any(size(sketch.numbers) for sketch in gradients):
        way_out = "Use data, rewards or a model that give the loss a slope in the first steps, or more --steps."
        return _undecided(f"all gradients are zero, unsharded too, so no fault could show. {way_out}", "set-up")
    if comparison.precision(found) >= 1:
        way_out = "Seed what draws the batches, or pass --float32."
        return _undecided(f"two unsharded runs differ so much that no fault would show. {way_out}", "script")
    if unsharded.failure:
        report = _unsharded_failure(sharded, unsharded)
        return replace(report, compared=[f"{findings.compared(found, unsharded)[0]}: these agree"])
    return None


def _unsharded_failure(sharded: Run, unsharded: Run) -> VerifyReport:
    if not sharded.failure:
        fault = "verify", "The script runs sharded, so the fault is in verify's stand-in for FSDP."
    elif unsharded.record.merged("ended early"):
        fault = "script", "The fault is the script's, unless it cannot bear that verify ended its loops early."
    elif unsharded.is_out_of_time:
        fault = "set-up", "Give it a smaller model or batch, or --shrink."
    else:
        fault = "script", "The fault is in the script or its arguments, and not in FSDP."
    subject = "the script fails unsharded too: it" if sharded.failure else "the unsharded run"
    report = _failed(unsharded, subject, *(_own_cause(unsharded) or fault))
    report.hints += ["--no-resume leaves the checkpoint out."] * bool(unsharded.facts.get("saving"))
    return report


def _failed(run: Run, subject: str, blame: str, hint: str) -> VerifyReport:
    report = findings.failure(run, subject)
    return replace(report, verdict="could not tell", blame=blame, hints=[*report.hints, hint])


def _own_cause(run: Run) -> tuple[str, str] | None:
    """A cause that lies with `verify` or the machine, and so says nothing of the script."""
    error = run.outcome.detail
    if place := run.facts.get("raised by verify"):
        return "verify", f"The error comes from verify itself, at {place}. Please report it."
    if "status -9" in error and not run.has_hung:
        return "set-up", "A rank was killed, as when memory runs out. Pass --shrink or fewer --ranks."
    if run.outcome.backend == "gloo" and _NO_GPU.search(error):
        return "verify", "The script is not at fault: verify has no stand-in for this use of a GPU. Run it on one."
    if _REFUSED_WRITE.search(error) or (run.plan.seal == Seal.LANDLOCK and _DENIED.search(error)):
        return "verify", "verify could not redirect this write, and refused it. Have the script write to a new folder."
    if (hosts := run.record.merged("refused")) and re.search(r"Connect|URLError|gaierror|resol|refused", error):
        return "verify", f"verify keeps the script from reaching {', '.join(hosts)}. --allow-network lets it."
    return None
