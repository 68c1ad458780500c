"""An FSDP2 unit trains fp32 adapters next to frozen bf16 weights."""

from fsdp_compat.scenarios.adapters import lora_on_bf16
from fsdp_compat.scenarios.case import FSDP2, PEFT, Case

CASES = [
    Case(lora_on_bf16, ("raw",), fails_with="uniform original", proven_on=("v4.57", "v4.45"), needs=FSDP2 | PEFT),
]
