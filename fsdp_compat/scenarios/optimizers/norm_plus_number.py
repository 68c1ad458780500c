"""An update that is divided by its norm plus a number, or by a sum of norms, is one process's."""

from typing import Any

from fsdp_compat.scenarios import optimizing
from fsdp_compat.scenarios.case import FSDP2, Case


def with_epsilon() -> str:
    return optimizing.expect_own_update(lambda gradient: gradient / (gradient.norm() + 0.1))


def with_other_norms() -> str:
    def direction(gradient: Any) -> Any:
        return gradient / (gradient.norm() + (1e-6 / (gradient.abs() + 1e-4)).norm())

    return optimizing.expect_own_update(direction)


CASES = [
    Case(job, fails_with="wrong: .*weights differ", proven_on=("v4.57",), needs=FSDP2, ranks=ranks)
    for job, ranks in ((with_epsilon, 2), (with_other_norms, 3))
]
