"""A model that accelerate shards and compiles trains as on one process."""

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def compiled() -> str:
    jobs.launch(2)
    model, batch = toys.llama(use_cache=False, layers=1), toys.lm_batch(2 * rig.world())
    want = reference.sgd(model, batch)
    accelerator, model, optimizer = jobs.prepare(model, dynamo_backend="eager")
    accelerator.backward(model(**toys.mine(batch)).loss)
    optimizer.step()
    return reference.expect_weights(model, want)


CASES = [Case(compiled, fails_with="KeyError: 'model", proven_on=("v4.53",), needs=FSDP2_ACCELERATE)]
