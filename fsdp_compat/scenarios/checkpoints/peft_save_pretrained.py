"""A peft model's save_pretrained must write the whole adapter, on every rank or from a gathered state dict."""

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, saving
from fsdp_compat.scenarios.case import FSDP2, PEFT, Case


def every_rank(fsdp: int, flags: str) -> str:
    model = jobs.shard(fsdp, saving.build(flags), **{"use_orig_params": True} if fsdp == 1 else {})
    model.save_pretrained(str(rig.scratch() / "final"), is_main_process=rig.rank() == 0)
    return saving.expect_saved(rig.scratch() / "final", saving.build(flags))


def from_state_dict(flags: str) -> str:
    saving.launch(1, flags)
    trainer = saving.trainer(flags, max_steps=1, learning_rate=0.0)
    trainer.train()
    state = trainer.accelerator.get_state_dict(trainer.model)
    if rig.rank() == 0:
        trainer.accelerator.unwrap_model(trainer.model).save_pretrained(str(rig.scratch() / "final"), state_dict=state)
    return saving.expect_saved(rig.scratch() / "final", saving.build(flags))


CASES = [
    Case(every_rank, (1, "head"), fails_with="missing or wrong", proven_on=("v4.44",), needs=PEFT),
    Case(every_rank, (2, "lora"), fails_with="invalid python storage", proven_on=("v4.57",), needs=PEFT | FSDP2),
    Case(from_state_dict, ("head",), fails_with="hang", proven_on=("latest",), needs=PEFT, hangs=True),
]
