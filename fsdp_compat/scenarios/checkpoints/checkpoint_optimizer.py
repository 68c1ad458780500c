"""Saving must not change the optimizer, and must work when some of a unit's parameters have no state."""

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import reference, saving, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def part_of_a_unit() -> str:
    from accelerate import Accelerator

    saving.launch(1, "")
    accelerator = Accelerator()
    model = accelerator.prepare(saving.build(""))
    chosen = [p for name, p in model.named_parameters() if "q_proj" in name]
    optimizer = accelerator.prepare(torch.optim.AdamW(chosen, **reference.ADAM))
    accelerator.backward(model(**toys.mine(saving.batch(""))).loss)
    optimizer.step()
    accelerator.save_state(str(rig.scratch() / "state"))
    before = [optimizer.state[p]["exp_avg"].clone() for p in chosen if p.numel()]
    optimizer.step()
    accelerator.load_state(str(rig.scratch() / "state"))
    after = [optimizer.state[p]["exp_avg"] for p in chosen if p.numel()]
    return rig.expect(all(map(torch.equal, before, after)), "the saved moments came back")


def before_the_first_step(flags: str) -> str:
    saving.launch(2, flags)
    loop = saving.Loop(flags)
    loop.accelerator.save_state(str(rig.scratch() / "state"))
    loop.train(2)
    return loop.expect_steps(2)


CASES = [
    Case(part_of_a_unit, fails_with="is not in the optimizer state", proven_on=("v4.45",)),
    Case(
        before_the_first_step,
        ("sharded",),
        fails_with="differ from one process",
        proven_on=("latest",),
        needs=FSDP2_ACCELERATE | {"accelerate": Range("1.7")},
    ),
]
