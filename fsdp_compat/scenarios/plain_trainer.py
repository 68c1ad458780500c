"""Trainer with nothing but FSDP settings, beside one process."""

from typing import Any

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys


def expect_as_alone(**options: Any) -> str:
    """Call `jobs.launch` first."""
    model, batch = toys.llama(use_cache=False), toys.lm_batch(2 * rig.world())
    want, trainer = reference.adam(model, batch), jobs.trainer(model, batch, **options)
    trainer.train()
    return reference.expect_weights(trainer.model, want)
