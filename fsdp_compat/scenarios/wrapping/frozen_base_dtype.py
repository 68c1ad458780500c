"""Under accelerate's FSDP2 with mixed precision, LoRA trains and its frozen base stays in bf16."""

from fsdp_compat.scenarios.adapters import lora_on_bf16
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, PEFT, Case

CASES = [
    Case(
        lora_on_bf16,
        ("accelerate",),
        fails_with="changed their dtype",
        proven_on=("v4.57", "v4.54"),
        needs=FSDP2_ACCELERATE | PEFT,
    )
]
