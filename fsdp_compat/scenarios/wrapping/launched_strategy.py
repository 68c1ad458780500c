"""A config that names FSDP1's strategy only in `fsdp_reshard_after_forward` must be told that this has no effect."""

import warnings

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import Case


def launch(strategy: str) -> str:
    # The launcher exports its default strategy beside the config's.
    jobs.launch(1, sharding_strategy="FULL_SHARD", reshard_after_forward=strategy.lower())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, model, _ = jobs.prepare(toys.llama())
    is_told = any(f"fsdp_sharding_strategy: {strategy}" in str(warning.message) for warning in caught)
    used = model.sharding_strategy.name
    return rig.expect(is_told and used == "FULL_SHARD", f"it runs as {used}, with {'a' if is_told else 'no'} warning")


NEEDS = {"accelerate": Range("1.6")}
CASES = [Case(launch, ("SHARD_GRAD_OP",), fails_with="with no warning", proven_on=("latest", "v4.57"), needs=NEEDS)]
