"""trainer.save_model must write what one process would, in either checkpoint format."""

from fsdp_compat import rig
from fsdp_compat.scenarios import reference, saving
from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case


def save_model(fsdp: int, flags: str) -> str:
    saving.launch(fsdp, flags)
    trainer = saving.trainer(flags, max_steps=2)
    trainer.train()
    trainer.save_model(str(rig.scratch() / "final"))
    return saving.expect_saved(rig.scratch() / "final", reference.adam(saving.build(flags), saving.batch(flags), 2))


NOTHING = "nothing was written"
CASES = [
    Case(save_model, (1, "sharded+tied"), fails_with=NOTHING, proven_on=("v4.45",)),
    Case(save_model, (1, "sharded+tied+compile"), fails_with=NOTHING, proven_on=("latest",)),
    Case(save_model, (2, "sharded+tied"), fails_with=NOTHING, proven_on=("v4.57",), needs=FSDP2_TRAINER),
]
