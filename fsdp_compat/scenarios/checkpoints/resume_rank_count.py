"""A run resumed on three ranks must go on as the two-rank run would have."""

import json

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import saving, toys
from fsdp_compat.scenarios.case import Case


def batch_size() -> str:
    saving.launch(1, "")
    checkpoint = saving.checkpointed("")

    def as_two_ranks_leave_it() -> None:
        (checkpoint / "rng_state_2.pth").unlink()
        state = json.loads((checkpoint / "trainer_state.json").read_text())
        (checkpoint / "trainer_state.json").write_text(json.dumps(state | {"train_batch_size": saving.ROWS // 2}))

    saving.on_rank_0(as_two_ranks_leave_it)
    saving.trainer("", max_steps=3, save_strategy="steps", save_steps=3).train(resume_from_checkpoint=str(checkpoint))
    return saving.expect_resumed("", True)


def accumulation() -> str:
    saving.launch(1, "")
    loop, folder = saving.Loop("", gradient_accumulation_steps=2), rig.scratch() / "state"
    with loop.accelerator.accumulate(loop.model):
        loop.accelerator.backward(loop.model(**toys.mine(saving.batch(""))).loss)
    loop.accelerator.save_state(str(folder))
    saving.on_rank_0((folder / "random_states_2.pkl").unlink)
    loop = saving.Loop("", gradient_accumulation_steps=2)
    loop.accelerator.load_state(str(folder))
    return rig.expect(loop.accelerator.step == 1, f"the accumulation count is {loop.accelerator.step} of 1")


CASES = [
    Case(accumulation, fails_with="count is 0", proven_on=("latest",), needs={"accelerate": Range("0.34")}, ranks=3),
    Case(batch_size, fails_with="differ from one process", proven_on=("v4.57",), ranks=3),
]
