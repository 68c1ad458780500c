"""A temperature that the optimizer holds beside the model trains, and resumes, as on one process."""

from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def _parts() -> tuple[Any, Any, Any]:
    model, scale = toys.llama(use_cache=False).to(rig.device()), torch.nn.Parameter(torch.ones(3, device=rig.device()))
    return model, scale, torch.optim.AdamW([scale, *model.parameters()], **reference.ADAM)


def _step(model: Any, scale: Any, optimizer: Any, rows: toys.Batch) -> None:
    (model(**rows).logits[..., :3] * scale - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def temperature() -> str:
    from accelerate import Accelerator

    jobs.launch(2)
    batch, alone, (model, scale, optimizer) = toys.lm_batch(2 * rig.world()), _parts(), _parts()
    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(model, optimizer)
    for _ in range(3):
        _step(*alone, toys.on_device(batch))
        _step(model, scale, optimizer, toys.mine(batch))
        accelerator.save_state(str(rig.scratch() / "state"))
        optimizer.state.clear()
        accelerator.load_state(str(rig.scratch() / "state"))
    rig.expect(torch.allclose(scale, alone[1], atol=1e-5), f"the temperature is {scale.tolist()}")
    return reference.expect_weights(model, alone[0])


FP16 = {"fp16": "the job scales no loss"}
CASES = [Case(temperature, fails_with="KeyError", proven_on=("latest", "v4.57"), needs=FSDP2_ACCELERATE, not_with=FP16)]
