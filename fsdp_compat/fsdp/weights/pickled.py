"""Tells what a pickled tensor, DTensor or ShardedTensor holds, from stand-ins for the objects in the pickle."""

import collections
from typing import Any, NamedTuple


class StandIn(dict[Any, Any]):
    """Takes the place of a class or function that a pickle names, and only records what it is given."""

    args: tuple[Any, ...]
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *args: Any, **_: Any) -> "StandIn":
        self = super().__new__(cls)
        self.args = args
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def append(self, item: Any) -> None:
        self[len(self)] = item

    @property
    def fields(self) -> dict[str, Any]:
        """The object's attributes, whether its class has slots or not."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {name: value for part in parts for name, value in (part or {}).items()}


class View(NamedTuple):
    """A plain tensor, as its place in a storage."""

    storage: Any
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Shards(NamedTuple):
    """One rank's share of a tensor. Each key has an entry for each dimension, which orders the blocks along it."""

    shape: tuple[int, ...]
    dtype: Any
    blocks: dict[tuple[Any, ...], View]


def tensor_of(value: Any) -> Any:
    """A View or Shards, or None for what is no tensor. Raises NotImplementedError for other kinds of tensor."""
    if not isinstance(value, StandIn) or not (name := type(value).__name__).startswith("_rebuild_"):
        return None
    return _rebuilt(name, value.args)


def _rebuilt(function: str, args: tuple[Any, ...]) -> Any:
    if function in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return View(args[0], args[6] if function == "_rebuild_tensor_v3" else args[0].dtype, *args[1:4])
    if function in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
        return tensor_of(args[0])
    if function != "_rebuild_from_type_v2":
        raise NotImplementedError(f"a tensor from {function}")
    inner, kind, inner_args, state = args
    if inner.__name__ != "_rebuild_wrapper_subclass":
        return _rebuilt(inner.__name__, inner_args)
    _, dtype, shape, *_ = inner_args
    if kind.__name__ == "ShardedTensor":
        shards = [shard.fields for shard in state[0]]
        blocks = {tuple(shard["metadata"].fields["shard_offsets"]): tensor_of(shard["tensor"]) for shard in shards}
    elif kind.__name__ == "DTensor":
        blocks = {_place(state[1]["_spec"].fields, len(shape)): tensor_of(state[1]["_local_tensor"])}
    else:
        raise NotImplementedError(f"a {kind.__name__}")
    return Shards(shape, dtype, blocks)


def _place(spec: dict[str, Any], dimensions: int) -> tuple[Any, ...]:
    along = collections.defaultdict(list)
    for placement, coordinate in zip(spec["placements"], spec["mesh"].fields["_coordinate_on_dim"], strict=True):
        if (kind := type(placement).__name__) == "Shard":
            along[placement.fields["dim"] % dimensions].append(coordinate)
        elif kind != "Replicate":
            raise NotImplementedError(f"a DTensor with the placement {kind}")
    return tuple(tuple(along[dimension]) for dimension in range(dimensions))
