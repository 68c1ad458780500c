"""Finds transformers' KV caches among a module's inputs and outputs."""

import sys
from collections.abc import Callable
from typing import Any


def is_cache(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def without(value: Any, unwanted: Callable[[Any], bool]) -> Any:
    """A copy of nested containers as plain dicts and lists, with None for each unwanted item."""
    if isinstance(value, dict):
        return {key: without(item, unwanted) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [without(item, unwanted) for item in value]
    return None if unwanted(value) else value
