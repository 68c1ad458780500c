"""A 4-bit base is sharded and never cast, whatever its storage."""

from fsdp_compat.scenarios.case import Case
from fsdp_compat.scenarios.qlora import NEEDS, job


def case(*args: object, fails_with: str, also: tuple[str, ...] = (), ranks: int = 2) -> Case:
    return Case(job, args, fails_with=fails_with, proven_on=("clients", *also), needs=NEEDS, ranks=ranks)


INTEGER, OFF = "Cannot flatten integer", "wrong: .*the update is off"
CASES = [
    case(1, "uint8", fails_with=INTEGER, also=("v5.0",), ranks=3),
    case(1, "uint8", "trainer", "flat", "ram", "bias", "nested", "resume", "generate", fails_with=INTEGER),
    case(1, "float16", "bf16", "sharded", "resume", fails_with=OFF, also=("v5.0",)),
    case(1, "float16", "trainer", "checkpointing", "generate", fails_with="!= c10::Half"),
    case(1, "float32", "zero2", "resume", "generate", fails_with="changing the parameters between forward"),
    case(2, "uint8", "nested", "dora", "resume", fails_with="holds 6|only Tensors of floating", also=("v5.0",)),
    case(2, "float16", "bf16", "trainer", "ram", fails_with=OFF),
    case(2, "float32", "bf16", "sharded", "resume", fails_with="is invalid for input of size"),
]
