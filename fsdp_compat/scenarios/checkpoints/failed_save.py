"""A save that fails on one rank must raise on all of them, and leave the earlier checkpoint as it was."""

import errno
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from fsdp_compat import rig
from fsdp_compat.scenarios import saving
from fsdp_compat.scenarios.case import Case


def full_disk(rank: int, file_name: str) -> Any:
    """Inside, one rank cannot write files with this name."""
    save = torch.save

    def failing(value: Any, file: Any, *args: Any, **kwargs: Any) -> None:
        if rig.rank() == rank and file_name in str(file):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(value, file, *args, **kwargs)

    return mock.patch("torch.save", failing)


def save_state(naming: str) -> str:
    from accelerate.utils import ProjectConfiguration

    saving.launch(1, "")
    folder = rig.scratch() / "run"
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=naming == "numbered", total_limit=1)
    loop = saving.Loop("", project_config=project)
    loop.train(1)
    loop.accelerator.save_state(str(folder))
    dist.barrier()
    before = saving.files_in(folder)
    loop.train(1)
    with full_disk(0, "optimizer"):
        error = saving.error_of(lambda: loop.accelerator.save_state(str(folder)))
    dist.barrier()
    rig.expect("No space left" in error, f"the cause is not named: {error}")
    rig.expect(saving.files_in(folder) == before, "the earlier checkpoint has changed")
    loop.accelerator.save_state(str(folder))
    rig.expect(len(saving.files_in(folder)) == len(before), "files were left behind")
    loop.train(1)
    loop.accelerator.load_state(None if naming == "numbered" else str(folder))
    loop.train(2)
    return loop.expect_steps(4)


def rotation() -> str:
    saving.launch(1, "")
    checkpoint = saving.checkpointed("")
    before = saving.files_in(checkpoint)
    trainer = saving.trainer("", save_strategy="steps", save_steps=2, save_total_limit=1)
    with full_disk(1, "rng_state"):
        error = saving.error_of(lambda: trainer.train(resume_from_checkpoint=True))
    rig.expect("No space left" in error, f"the cause is not named: {error}")
    rig.expect(saving.files_in(checkpoint) == before, "the earlier checkpoint has changed")
    return saving.expect_resumed("", True)


CASES = [
    Case(save_state, ("same-folder",), fails_with="has changed", proven_on=("oldest",)),
    Case(save_state, ("numbered",), fails_with="has changed", proven_on=("latest",)),
    Case(rotation, fails_with="without an error|has changed|hang|No such file", proven_on=("latest",), hangs=True),
]
