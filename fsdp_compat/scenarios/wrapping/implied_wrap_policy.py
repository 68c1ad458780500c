"""A size or a layer name given to accelerate's plugin must take effect without the name of its policy."""

from typing import Any

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import tricky
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def implied(fsdp: int, by: str) -> str:
    settings: dict[str, Any] = {"min_num_params": 1000} if by == "size" else {"transformer_cls_names_to_wrap": "Block"}
    return tricky.train_with_plugin(fsdp, **settings)


CASES = [
    Case(
        implied, (1, "size"), fails_with="1 units", proven_on=("latest", "v4.44"), needs={"accelerate": Range("0.34")}
    ),
    Case(implied, (2, "class"), fails_with="1 units", proven_on=("v4.57",), needs=FSDP2_ACCELERATE),
]
