"""A second Trainer goes on with the model that the first has wrapped, given the wrapper or the model in it."""

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import Case


def two_stages(given: str) -> str:
    jobs.launch(1)
    model, batch = toys.llama(use_cache=False), toys.lm_batch(2 * rig.world())
    want, first = reference.adam(reference.adam(model, batch, 2), batch, 2), jobs.trainer(model, batch, max_steps=2)
    first.train()
    second = jobs.trainer(first.model if given == "wrapper" else model, batch, max_steps=2)
    second.train()
    return reference.expect_weights(second.model, want)


FAILS = "exactly one of input_ids|already have FSDP applied|batch received was empty|whose FSDP wrapper cannot be found"
CASES = [Case(two_stages, (given,), fails_with=FAILS, proven_on=("latest", "v4.57")) for given in ("wrapper", "inner")]
