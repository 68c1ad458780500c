"""A sharded mixture of experts must return the router loss and hidden states that it returns unsharded."""

from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import FSDP2, Case


def mixture(kind: str, **settings: Any) -> Any:
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": toys.VOCAB}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    config = tf.AutoConfig.for_model(kind, **shape, **heads, **experts, **settings)
    return tf.AutoModelForCausalLM.from_config(config).to(rig.device())


def describe(model: Any) -> str:
    out = model(**toys.on_device(toys.lm_batch(2)), output_router_logits=True, output_hidden_states=True)
    counts = f"{len(out.router_logits or ())} routers, {len(out.hidden_states or ())} hidden states"
    return f"router loss {float(out.aux_loss or 0):.4f}, {counts}"


def compare(model: Any, want: str) -> str:
    got = describe(model)
    return rig.expect(got == want, f"{got}; one process gives {want}")


def renamed_class() -> str:
    rig.start()
    model = mixture("mixtral")
    want = describe(mixture("mixtral"))
    return compare(jobs.shard(2, model, type(model.model)), want)


def split_path() -> str:
    """The model finds its routers by a path of two names, and FSDP1's wrapper comes between them."""
    rig.start()
    model = mixture("minimax")
    want = describe(mixture("minimax"))
    return compare(jobs.shard(1, model, type(model.model.layers[0].mlp)), want)


CASES = [
    Case(
        renamed_class,
        fails_with="0 routers|NoneType|'int' object has no attribute 'to'",
        proven_on=("latest", "v4.57"),
        needs=FSDP2 | {"transformers": Range("4.54")},
    ),
    Case(
        split_path,
        fails_with="0 routers|IndexError",
        proven_on=("latest",),
        needs={"transformers": Range("5.0")},
    ),
]
