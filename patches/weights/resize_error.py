"""`resize_token_embeddings` reads a shard's shape, and makes layers that FSDP and the optimizer do not know.

A unit's layout is fixed when it is made, so the call is refused before it changes anything. Delete this patch when
transformers resizes a sharded model, or refuses to.
"""

from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.owners import states_around
from fsdp_compat.fsdp.param_groups import holders_of
from fsdp_compat.fsdp.states import param_groups, state_of
from fsdp_compat.fsdp.units import bare, is_managed, units


def resize(
    original: Original,
    model: Module,
    new_num_tokens: Any = None,
    pad_to_multiple_of: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_managed(model) and (new_num_tokens or pad_to_multiple_of) and has_sharded_embeddings(model):
        embedding = model.get_input_embeddings()
        rows, multiple = getattr(bare(embedding), "num_embeddings", 0), pad_to_multiple_of or 1
        if -(-(new_num_tokens or rows) // multiple) * multiple == rows:
            return embedding
        note(PATCH.id, "a resize of a sharded model is refused")
        raise FsdpCompatError(
            "resize_token_embeddings cannot change a sharded model, whose units have a fixed layout, so nothing was "
            "changed. Call it before FSDP, accelerator.prepare or trainer.train shards the model."
        )
    return original(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def has_sharded_embeddings(model: Module) -> bool:
    layers = {bare(layer) for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer}
    states = [*states_around(model), *map(state_of, units(model))]
    held = {module for state in states for group in param_groups(state) for module, _ in holders_of(group)}
    return any(not held.isdisjoint(layer.modules()) for layer in layers)


PATCH = Patch(
    id="resize-error",
    fixes="resize_token_embeddings on a sharded model stops at once, and says to resize before sharding",
    symptom="In resize_token_embeddings: not enough values to unpack (expected 2, got 1), or got mixed",
    kind=Kind.STOP,
    harm=Harm.CRASH,
    affects={"transformers": Range()},
    targets=(Wrap("transformers.modeling_utils", "PreTrainedModel.resize_token_embeddings", resize),),
)
