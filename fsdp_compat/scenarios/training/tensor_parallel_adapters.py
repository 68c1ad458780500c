"""An adapter that an older peft has sized for a part of its layer is refused."""

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import layouts
from fsdp_compat.scenarios.case import Case


def train(layout: str) -> str:
    try:
        return layouts.lora(layout)
    except FsdpCompatError as error:
        return f"refused: {error}"


OLD_PEFT = layouts.LAUNCHED_TENSORS | {"peft": Range("0.18.0", "0.19.0")}
CASES = [Case(train, ("launched-tensors",), fails_with="weights differ", proven_on=("v4.57",), needs=OLD_PEFT, ranks=4)]
