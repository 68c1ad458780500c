"""A checkpoint must hold every trainable tensor, whole."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import saving
from fsdp_compat.scenarios.case import FSDP2_TRAINER, PEFT, Case


def adapter_file(fsdp: int) -> str:
    saving.launch(fsdp, "lora")
    saved = torch.load(saving.checkpointed("lora") / "pytorch_model_fsdp.bin", weights_only=False)
    want = sum(p.numel() for p in saving.build("lora").parameters() if p.requires_grad)
    got = sum(getattr(tensor, "_local_tensor", tensor).numel() for tensor in saved.values())
    return rig.expect(got == want, f"the file has {got} of the adapter's {want} numbers")


CASES = [
    Case(saving.resume, (1, "unfrozen"), fails_with="lacks 1 of", proven_on=("v4.45",), needs=PEFT),
    Case(adapter_file, (2,), fails_with="the file has", proven_on=("v4.57",), needs=PEFT | FSDP2_TRAINER),
]
