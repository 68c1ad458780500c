"""A checkpoint that has lost a file must stop every rank, and an interrupted save must not count as the latest."""

import shutil

from fsdp_compat import rig
from fsdp_compat.scenarios import saving
from fsdp_compat.scenarios.case import Case


def lost_file(name: str) -> str:
    saving.launch(1, "")
    checkpoint = saving.checkpointed("")
    saving.on_rank_0((checkpoint / name).unlink)
    error = saving.error_of(lambda: saving.trainer("").train(resume_from_checkpoint=str(checkpoint)))
    rig.expect(f"{name} is missing" in error, f"the file is not named: {error}")
    return "every rank names the missing file"


def interrupted_save() -> str:
    saving.launch(1, "")
    checkpoint = saving.checkpointed("")
    unfinished = shutil.ignore_patterns("trainer_state.json", "scheduler.pt")
    saving.on_rank_0(lambda: shutil.copytree(checkpoint, checkpoint.with_name("checkpoint-3"), ignore=unfinished))
    return saving.expect_resumed("", True)


CASES = [
    Case(lost_file, ("optimizer.bin",), fails_with="without an error", proven_on=("oldest",)),
    Case(lost_file, ("scheduler.pt",), fails_with="without an error", proven_on=("latest",)),
    Case(interrupted_save, fails_with="FileNotFoundError", proven_on=("v4.45",)),
]
