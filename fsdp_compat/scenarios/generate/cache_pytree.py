"""With the KV cache on, frozen layers are freed as with it off, and the cache that comes back is one process's."""

from typing import Any

import torch
from torch.utils import _pytree

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, toys, variants
from fsdp_compat.scenarios.case import FSDP2, FSDP2_ACCELERATE, PEFT, Case
from fsdp_compat.scenarios.gauges import peak_gathered_share


def register_as_an_export_does() -> None:
    """transformers 4.56 and later make the cache a pytree only here."""
    from transformers import DynamicCache
    from transformers.integrations import executorch

    if DynamicCache not in _pytree.SUPPORTED_NODES:
        getattr(executorch, "register_dynamic_cache_export_support", lambda: None)()


def lora_memory(route: str) -> str:
    from peft.utils.other import fsdp_auto_wrap_policy

    register_as_an_export_does()
    if route == "trainer":
        jobs.launch(1, use_orig_params=False)
    batch = toys.lm_batch(2)

    def share(use_cache: bool) -> float:
        model = toys.lora(toys.llama(layers=8, width=64, use_cache=use_cache), r=2)
        if route == "trainer":
            return peak_gathered_share(jobs.trainer(model, batch, max_steps=1).train)
        model = jobs.shard(1, model, auto_wrap_policy=fsdp_auto_wrap_policy(model))
        return peak_gathered_share(lambda: model(**toys.mine(batch)).loss.backward())

    on, off = share(True), share(False)
    return rig.expect(on <= 1.1 * off, f"{on:.0%} gathered at peak, {off:.0%} with the cache off")


def filled(route: str) -> str:
    register_as_an_export_does()
    if route == "accelerate":
        jobs.launch(2)
    else:
        rig.start()
    ids = toys.tokens(2).to(rig.device())

    def next_logits(model: Any) -> tuple[Any, torch.Tensor]:
        cache = model(input_ids=ids[:, :-1], use_cache=True).past_key_values
        return cache, model(input_ids=ids[:, -1:], past_key_values=cache, use_cache=True).logits.detach()

    plain_cache, want = next_logits(toys.llama(layers=3).to(rig.device()))
    model = toys.llama(layers=3)
    cache, got = next_logits(jobs.prepare(model)[1] if route == "accelerate" else jobs.shard(2, model))
    diff = (got - want).abs().max().item()
    figure = rig.expect(diff < variants.tolerance(1e-5), f"logits of the next token differ by {diff:.1e}")
    leaves = [len(_pytree.tree_leaves(each)) for each in (cache, plain_cache)]
    rig.expect(leaves[0] == leaves[1], f"outside FSDP the cache has {leaves[0]} leaves, not {leaves[1]}")
    return figure


EXPORTS = {"transformers": Range("4.45")}
CASES = [
    Case(filled, ("raw",), fails_with="logits", proven_on=("v4.54", "v4.57"), needs=FSDP2 | EXPORTS),
    Case(filled, ("accelerate",), fails_with="logits", proven_on=("v4.54",), needs=FSDP2_ACCELERATE | EXPORTS),
    Case(lora_memory, ("raw",), fails_with="gathered at peak", proven_on=("v4.54", "latest"), needs=PEFT | EXPORTS),
    Case(lora_memory, ("trainer",), fails_with="gathered at peak", proven_on=("v4.54",), needs=PEFT | EXPORTS),
]
