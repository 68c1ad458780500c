"""Resuming must load every trainable tensor, or stop every rank and name what is missing."""

import dataclasses

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import saving
from fsdp_compat.scenarios.case import FSDP2_TRAINER, PEFT, Case
from fsdp_compat.scenarios.saving import resume


def lost_tensor(fsdp: int) -> str:
    saving.launch(fsdp, "lora")
    file = saving.checkpointed("lora") / "pytorch_model_fsdp.bin"
    kept = {key: value for key, value in torch.load(file).items() if "1.self_attn.v_proj.lora_B" not in key}
    saving.on_rank_0(lambda: torch.save(kept, file))
    error = saving.error_of(lambda: saving.expect_resumed("lora", file.parent))
    rig.expect("1.self_attn.v_proj.lora_B" in error, f"the tensor is not named: {error}")
    return "every rank names the missing tensor"


BOTH = PEFT | FSDP2_TRAINER
CASES = [
    Case(lost_tensor, (1,), fails_with="not named", proven_on=("v4.45",), needs=PEFT),
    Case(resume, (1, "lora"), fails_with="differ from one process", proven_on=("latest",), needs=PEFT),
    Case(resume, (2, "lora"), fails_with="DTensor", proven_on=("v4.57",), needs=BOTH),
    Case(
        resume,
        (2, "sharded+lora+checkpointing"),
        fails_with="While copying the parameter",
        proven_on=("latest",),
        needs=BOTH,
    ),
]
# load-whole-weights would cut the tensors that the Trainer loads.
CASES = [dataclasses.replace(case, also_without=(*case.also_without, "load-whole-weights")) for case in CASES]
