"""Finds weights that should be one parameter and that FSDP does not treat as one."""

from collections.abc import Iterator
from typing import Any

import torch

from fsdp_compat.report.layout import Layout, Slot, Weight, unwrapped

_SAMPLE = 4096


def broken_ties(layout: Layout) -> Iterator[tuple[Slot, Slot, str]]:
    """The two places, and what is wrong between them."""
    for weight in layout.weights:
        first, *others = weight.slots
        for slot in others:
            if not _gathered_for(layout, weight, slot):
                yield first, slot, "are one parameter, but lie in different units"
    declared = dict(_declared_pairs(layout))
    for (embedding, head), tied in declared.items():
        if tied and layout.by_slot[embedding] is not layout.by_slot[head]:
            yield embedding, head, "are tied in the model's config, but are two parameters"
    if not declared:
        for table in vocabulary_weights(layout):
            for other in layout.weights if isinstance(table.slots[0][0], torch.nn.Embedding) else ():
                if isinstance(other.slots[0][0], torch.nn.Linear) and _are_copies(table, other):
                    yield table.slots[0], other.slots[0], "hold the same values, but are two parameters"


def vocabulary_weights(layout: Layout) -> list[Weight]:
    """Embedding tables, and the heads that have their shape."""
    shapes = {weight.shape for (module, _), weight in layout.by_slot.items() if isinstance(module, torch.nn.Embedding)}
    return [weight for weight in layout.weights if weight.shape in shapes]


def _gathered_for(layout: Layout, weight: Weight, slot: Slot) -> bool:
    return slot[0] not in layout.homes or layout.homes[slot[0]] is layout.homes.get(weight.slots[0][0])


def _declared_pairs(layout: Layout) -> Iterator[tuple[tuple[Slot, Slot], bool]]:
    """The embedding and head of each transformers model, and whether it says that they are tied."""
    for module in layout.paths:
        if hasattr(type(module), "get_output_embeddings") and hasattr(module, "config"):
            try:
                ends = module.get_input_embeddings(), module.get_output_embeddings()
            except (NotImplementedError, AttributeError):
                continue
            embedding, head = ((_base_layer(end), "weight") for end in ends)
            if embedding in layout.by_slot and head in layout.by_slot:
                keys = getattr(module, "all_tied_weights_keys", getattr(module, "_tied_weights_keys", True))
                fits = layout.by_slot[embedding].shape == layout.by_slot[head].shape
                yield (embedding, head), bool(getattr(module.config, "tie_word_embeddings", False) and keys and fits)


def _base_layer(module: Any) -> Any:
    if not isinstance(module, torch.nn.Module):
        return None
    return unwrapped(unwrapped(module)._modules.get("base_layer", module))


def _are_copies(one: Weight, other: Weight) -> bool:
    if one.shape != other.shape or one.local.is_meta or other.local.is_meta:
        return False
    start = max(one.start, other.start)
    parts = [weight.local[start - weight.start :] for weight in (one, other)]
    length = min(_SAMPLE, *map(len, parts))
    first, second = (part[:length].float().cpu() for part in parts)
    return len(first.unique()) > 2 and torch.equal(first, second)
