"""Finds weights that should be one parameter and that FSDP does not treat as one."""

from collections.abc import Iterator
from typing import Any

import torch

from fsdp_compat.fsdp.units import Holder, bare
from fsdp_compat.fsdp.weights.index import Weight
from fsdp_compat.tools.explain.units import UnitTree, own_elements, with_parents

_SAMPLE = 4096


def broken_ties(tree: UnitTree) -> Iterator[tuple[Holder, Holder, str]]:
    """Yield the two places, and what is wrong between them."""
    for weight in tree.weights:
        inside = [holder for holder in weight.holders if _is_gathered_at(tree, weight, holder)]
        for holder in dict.fromkeys(weight.holders):
            if inside and holder not in inside:
                yield inside[0], holder, "are one parameter, but lie in different units"
    declaring = [module for module in tree.paths if _declares_ties(module)]
    for embedding, head in dict.fromkeys(filter(None, (_declared_tie(tree, module) for module in declaring))):
        if tree.by_holder[embedding] is not tree.by_holder[head]:
            yield embedding, head, "are tied in the model's config, but are two parameters"
    lone = [] if declaring else [weight for weight in vocabulary_weights(tree) if len(set(weight.holders)) == 1]
    for table in (weight for weight in lone if isinstance(weight.holders[0][0], torch.nn.Embedding)):
        for other in lone:
            if isinstance(other.holders[0][0], torch.nn.Linear) and _are_copies(table, other):
                yield table.holders[0], other.holders[0], "hold the same values, but are two parameters"


def vocabulary_weights(tree: UnitTree) -> list[Weight]:
    """List the embedding tables, and the heads that have their shape."""
    shapes = {weight.shape for (module, _), weight in tree.by_holder.items() if isinstance(module, torch.nn.Embedding)}
    return [weight for weight in tree.weights if weight.shape in shapes]


def _is_gathered_at(tree: UnitTree, weight: Weight, holder: Holder) -> bool:
    return any(weight in unit.weights for unit in with_parents(tree.around[holder[0]]))


def _declares_ties(module: Any) -> bool:
    return hasattr(type(module), "get_output_embeddings") and hasattr(module, "config")


def _declared_tie(tree: UnitTree, model: Any) -> tuple[Holder, Holder] | None:
    """Return a transformers model's embedding and head, if it says that they are tied."""
    keys = getattr(model, "all_tied_weights_keys", getattr(model, "_tied_weights_keys", True))
    if not (keys and getattr(model.config, "tie_word_embeddings", False)):
        return None
    try:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    embedding, head = ((_base_layer(end), "weight") for end in ends)
    known = embedding in tree.by_holder and head in tree.by_holder
    return (embedding, head) if known and tree.by_holder[embedding].shape == tree.by_holder[head].shape else None


def _base_layer(module: Any) -> Any:
    if not isinstance(module, torch.nn.Module):
        return None
    return bare(bare(module)._modules.get("base_layer", module))


def _are_copies(one: Weight, other: Weight) -> bool:
    if one.shape != other.shape or one.tensor.is_meta or other.tensor.is_meta:
        return False
    owned = [own_elements(one), own_elements(other)]
    latest = max(start for _, start in owned)
    parts = [elements[latest - start :] for elements, start in owned]
    length = min(_SAMPLE, *map(len, parts))
    first, second = (part[:length].float().cpu() for part in parts)
    return len(first.unique()) > 2 and torch.equal(first, second)
