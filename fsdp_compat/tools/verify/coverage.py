"""What a verdict of `same` leaves unchecked."""

from fsdp_compat.tools.verify.rounding import rounding_in
from fsdp_compat.tools.verify.runs import Run

_COARSE = 1e-4


def gaps_in(sharded: Run, unsharded: Run) -> list[str]:
    """What is particular to this script comes first."""
    gaps, saved = [], sharded.saved
    if line := sharded.facts.get("stopped"):
        gaps.append(f"the script's end, with any save there: it was stopped at {line}")
    elif not unsharded.saved.files and not (saved.of_one_rank or saved.checkpoints or saved.unreadable):
        gaps.append("saving: the script wrote no tensors")
    if saved.of_one_rank:
        gaps.append(f"each rank's own files, such as {saved.of_one_rank[0]}")
    if unread := [*saved.unreadable, *unsharded.saved.unreadable, *unsharded.saved.damaged]:
        gaps.append(f"{unread[0]}, which cannot be read")
    if "checkpoint" not in sharded.facts:
        gaps.append("a resume" + "".join(f", and so {name}" for name in saved.checkpoints[:1]))
    if "evaluation" in sharded.record.merged("ended early"):
        gaps.append("the end of a long evaluation")
    if unsharded.plan.keeps_wrappers:
        gaps.append("what the script's own wrappers change, since the model needs them")
    if rounding_in(sharded.record) > _COARSE:
        gaps.append("faults within the rounding of 16 bits (see --float32)")
    gaps += ["the real model's size"] * sharded.plan.shrink
    gaps.append("later steps and other numbers of ranks")
    return gaps + ["a GPU's kernels, streams and memory"] * (sharded.outcome.backend == "gloo")
