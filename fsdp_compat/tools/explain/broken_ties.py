"""Finds weights that should be one parameter and that FSDP does not treat as one."""

from collections.abc import Iterator
from typing import Any

import torch

from fsdp_compat.fsdp.units import bare
from fsdp_compat.fsdp.weights.summary import Layout, Slot, Weight, with_parents

_SAMPLE = 4096


def broken_ties(layout: Layout) -> Iterator[tuple[Slot, Slot, str]]:
    """The two places, and what is wrong between them."""
    for unit in layout.units:
        for weight in unit.weights:
            inside = [slot for slot in weight.slots if unit in with_parents(layout.around.get(slot[0], unit))]
            for slot in weight.slots:
                if inside and slot not in inside:
                    yield inside[0], slot, "are one parameter, but lie in different units"
    declaring = [module for module in layout.paths if _declares_ties(module)]
    for embedding, head in dict.fromkeys(filter(None, (_declared_tie(layout, module) for module in declaring))):
        if layout.by_slot[embedding] is not layout.by_slot[head]:
            yield embedding, head, "are tied in the model's config, but are two parameters"
    lone = [] if declaring else [weight for weight in vocabulary_weights(layout) if len(weight.slots) == 1]
    for table in (weight for weight in lone if isinstance(weight.slots[0][0], torch.nn.Embedding)):
        for other in lone:
            if isinstance(other.slots[0][0], torch.nn.Linear) and _are_copies(table, other):
                yield table.slots[0], other.slots[0], "hold the same values, but are two parameters"


def vocabulary_weights(layout: Layout) -> list[Weight]:
    """Embedding tables, and the heads that have their shape."""
    shapes = {weight.shape for (module, _), weight in layout.by_slot.items() if isinstance(module, torch.nn.Embedding)}
    return [weight for weight in layout.weights if weight.shape in shapes]


def _declares_ties(module: Any) -> bool:
    return hasattr(type(module), "get_output_embeddings") and hasattr(module, "config")


def _declared_tie(layout: Layout, model: Any) -> tuple[Slot, Slot] | None:
    """A transformers model's embedding and head, if it says that they are tied."""
    keys = getattr(model, "all_tied_weights_keys", getattr(model, "_tied_weights_keys", True))
    if not (keys and getattr(model.config, "tie_word_embeddings", False)):
        return None
    try:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    embedding, head = ((_base_layer(end), "weight") for end in ends)
    known = embedding in layout.by_slot and head in layout.by_slot
    return (embedding, head) if known and layout.by_slot[embedding].shape == layout.by_slot[head].shape else None


def _base_layer(module: Any) -> Any:
    if not isinstance(module, torch.nn.Module):
        return None
    return bare(bare(module)._modules.get("base_layer", module))


def _are_copies(one: Weight, other: Weight) -> bool:
    if one.shape != other.shape or one.local.is_meta or other.local.is_meta:
        return False
    start = max(one.start, other.start)
    parts = [weight.local[start - weight.start :] for weight in (one, other)]
    length = min(_SAMPLE, *map(len, parts))
    first, second = (part[:length].float().cpu() for part in parts)
    return len(first.unique()) > 2 and torch.equal(first, second)
