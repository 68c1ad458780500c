"""An optimizer that multiplies one unreduced matrix by several numbers, as Muon does, takes one process's steps."""

from typing import Any

from fsdp_compat.scenarios import optimizing
from fsdp_compat.scenarios.case import FSDP2, Case


def orthogonal(gradient: Any) -> Any:
    if gradient.dim() < 2:
        return gradient
    columns = gradient / gradient.norm()
    for _ in range(3):
        gram = columns.T @ columns
        columns = 1.875 * columns - columns @ (1.25 * gram - (0.375 * gram) @ gram)
    return columns


def rotated_update() -> str:
    return optimizing.expect_own_update(orthogonal)


def capped(gradient: Any) -> Any:
    return gradient * gradient.norm().clamp(min=1e-3) / gradient.norm().clamp(min=0.5)


def capped_update() -> str:
    return optimizing.expect_own_update(capped)


CASES = [
    Case(job, fails_with="wrong: .*weights differ", proven_on=("v4.57",), needs=FSDP2, ranks=ranks)
    for job, ranks in ((rotated_update, 2), (capped_update, 3))
]
