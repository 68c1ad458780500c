"""FSDP2 moves inputs only on an accelerator, and torch 2.7 does not count the simulated one."""

import pytest

from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios.training.forward_without_inputs import factors


@pytest.mark.stacks("v5.17")
@pytest.mark.parametrize(("off", "ending"), [("", "right"), ("forward-without-inputs", "tuple index out of range")])
def test_fsdp2_needs_the_patch_on_an_accelerator(launcher, device, off, ending):
    outcome = launcher.run(Job(factors, (2,), env={"FSDP_COMPAT_DISABLE": off}, needs_device=True))
    assert ending in str(outcome), outcome.log
