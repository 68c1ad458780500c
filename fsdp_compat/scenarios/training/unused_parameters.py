"""FSDP2 ranks that use different experts of a unit must train as one process does, weight decay included."""

import transformers as tf

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys, uneven_use
from fsdp_compat.scenarios.case import COLLECTIVES_DIFFER, FSDP2, FSDP2_ACCELERATE, Case


def experts(*flags: str) -> str:
    return uneven_use.train(2, uneven_use.Routed(), {uneven_use.Mixture}, uneven_use.routed_inputs, 8, *flags)


def equally_sized_experts() -> str:
    """The ranks' buffers have one size, so nothing hangs and the gradients land on the wrong experts."""

    def inputs(number: int, rank: int) -> dict[str, object]:
        return uneven_use.routed_inputs(number, rank) | {"route": [rank]}

    return uneven_use.train(2, uneven_use.Routed(), {uneven_use.Mixture}, inputs, 2)


def qwen3_moe() -> str:
    jobs.launch(2)
    config = toys.llama().config.to_diff_dict() | {"model_type": "qwen3_moe"}
    model = tf.Qwen3MoeForCausalLM(
        tf.Qwen3MoeConfig(num_experts=16, num_experts_per_tok=2, moe_intermediate_size=8, **config)
    )
    batch = {key: value[:, :4].contiguous() for key, value in toys.lm_batch(2).items()}
    want = reference.sgd(model, batch)
    accelerator, model, optimizer = jobs.prepare(model)
    accelerator.backward(model(**toys.mine(batch)).loss)
    optimizer.step()
    return reference.expect_weights(model, want)


CASES = [
    Case(equally_sized_experts, fails_with="weights differ", proven_on=("latest", "v4.57", "v4.45"), needs=FSDP2),
    Case(experts, fails_with=COLLECTIVES_DIFFER, proven_on=("v4.57",), needs=FSDP2, ranks=3, hangs=True),
    Case(experts, ("no-sync", "bf16"), fails_with=COLLECTIVES_DIFFER, proven_on=("latest",), needs=FSDP2, hangs=True),
    Case(
        experts,
        ("accumulate", "offload"),
        fails_with=COLLECTIVES_DIFFER,
        proven_on=("latest",),
        needs=FSDP2,
        hangs=True,
    ),
    Case(
        qwen3_moe,
        fails_with=COLLECTIVES_DIFFER,
        proven_on=("v4.57",),
        needs=FSDP2_ACCELERATE | {"transformers": Range("4.51")},
        hangs=True,
    ),
]
