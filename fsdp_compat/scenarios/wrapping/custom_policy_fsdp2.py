"""A policy of the user's own must pick the units under FSDP2, as it does under FSDP1."""

import functools

from torch.distributed.fsdp import wrap

from fsdp_compat.scenarios import tricky
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def custom(kind: str) -> str:
    policies = {
        "object": wrap.ModuleWrapPolicy([tricky.Block]),
        "classes": functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={tricky.Block}),
        "size": functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=1000),
    }
    return tricky.train_with_plugin(2, auto_wrap_policy=policies[kind])


CASES = [
    Case(custom, ("object",), fails_with="1 units", proven_on=("latest",), needs=FSDP2_ACCELERATE),
    Case(custom, ("classes",), fails_with="1 units", proven_on=("v4.57",), needs=FSDP2_ACCELERATE),
    Case(custom, ("size",), fails_with="TypeError", proven_on=("latest",), needs=FSDP2_ACCELERATE),
]
