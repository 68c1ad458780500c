"""A config that names FSDP1's strategy only in `fsdp_reshard_after_forward` must get that strategy."""

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import Case


def launch(strategy: str) -> str:
    # The launcher exports its default strategy beside the config's.
    jobs.launch(1, sharding_strategy="FULL_SHARD", reshard_after_forward=strategy.lower())
    want = reference.sgd(toys.llama(), tricky.batch(), steps=2)
    _, model, optimizer = jobs.prepare(toys.llama())
    rig.expect(model.sharding_strategy.name == strategy, f"it runs as {model.sharding_strategy.name}")
    tricky.train(model, optimizer)
    return reference.expect_weights(model, want)


NEEDS = {"accelerate": Range("1.6")}
CASES = [
    Case(launch, ("SHARD_GRAD_OP",), fails_with="runs as FULL_SHARD", proven_on=("latest", "v4.57"), needs=NEEDS),
    Case(launch, ("HYBRID_SHARD",), fails_with="runs as FULL_SHARD", proven_on=("latest",), needs=NEEDS),
]
