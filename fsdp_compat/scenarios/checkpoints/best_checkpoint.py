"""When the loss falls at every step, load_best_model_at_end must end on the last step's weights."""

from fsdp_compat import rig
from fsdp_compat.scenarios import reference, saving
from fsdp_compat.scenarios.case import COLLECTIVES_DIFFER, FSDP2_TRAINER, Case


def last_is_best(fsdp: int, flags: str) -> str:
    saving.launch(fsdp, flags)
    trainer = saving.trainer(
        flags,
        max_steps=3,
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
        save_total_limit=1,
        load_best_model_at_end=True,
    )
    trainer.train()
    best = trainer.state.best_model_checkpoint
    rig.expect(best == str(rig.scratch() / "out" / "checkpoint-3"), f"the best checkpoint is said to be {best}")
    return reference.expect_weights(trainer.model, reference.adam(saving.build(flags), saving.batch(flags), 3))


WRONG = f"said to be|{COLLECTIVES_DIFFER}"  # whether the ranks agree on the wrong one is a race
CASES = [
    Case(last_is_best, (1, "sharded"), fails_with=WRONG, proven_on=("latest", "v4.54"), hangs=True),
    Case(
        last_is_best, (2, "sharded"), fails_with=WRONG, proven_on=("latest", "v4.57"), needs=FSDP2_TRAINER, hangs=True
    ),
]
