"""The arguments of one operation on DTensors, as torch's dispatcher holds them. Imports no torch."""

from typing import Any


def scalar_arguments(call: Any) -> dict[int, Any]:
    """Map the position of each argument that is neither a tensor nor a shape to its value."""
    pairs = enumerate(zip(call.flat_args_schema, call.local_args, strict=True))
    return {at: value for at, (described, value) in pairs if described is value and not isinstance(value, list | tuple)}


def put_arguments(call: Any, values: dict[int, Any]) -> None:
    call.local_args = tuple(values.get(at, value) for at, value in enumerate(call.local_args))
