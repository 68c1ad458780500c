"""Whatever accelerate picks for FSDP2, the model must be sharded by block and train as it does on one process."""

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def plain(model_name: str, policy: str) -> str:
    by_size = {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1000}
    jobs.launch(2, **(by_size if policy == "size" else {"transformer_cls_to_wrap": policy}))
    model = tricky.build(model_name)
    want = reference.sgd(model, tricky.batch(), steps=2)
    _, model, optimizer = jobs.prepare(model)
    tricky.train(model, optimizer)
    return tricky.expect_sharded_and_right(model, want)


def t5() -> str:
    """Four holders share the embedding, and accelerate gives two of them a unit."""
    jobs.launch(2)
    model = toys.t5()
    want = reference.sgd(model, tricky.batch(), steps=2)
    _, model, optimizer = jobs.prepare(model)
    tricky.train(model, optimizer)
    return tricky.expect_sharded_and_right(model, want, blocks=4)


NEEDS = FSDP2_ACCELERATE | {"accelerate": Range("1.8")}  # the size policy of earlier releases cannot run at all
BOTH = ("latest", "v4.57")
CASES = [
    Case(plain, ("tied-head", "size"), fails_with="does not support containers", proven_on=BOTH, needs=NEEDS),
    Case(plain, ("fused", "Linear"), fails_with="mixed torch.Tensor and DTensor", proven_on=BOTH, needs=NEEDS),
    Case(plain, ("tied-blocks", "Block"), fails_with="one trainable parameter", proven_on=BOTH, needs=NEEDS, ranks=3),
    Case(plain, ("bypass", "Block"), fails_with="mixed torch.Tensor and DTensor", proven_on=("latest",), needs=NEEDS),
    Case(t5, fails_with="one trainable parameter|is shared with", proven_on=("latest",), needs=FSDP2_ACCELERATE),
]
