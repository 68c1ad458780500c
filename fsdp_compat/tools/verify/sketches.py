"""Sketches: about a thousand numbers that stand for a tensor of any size.

A sketch is linear and keeps distances to a few percent. So each rank sketches its own shard, with no collective that
could hide or cause a fault, and the shards' sketches add up to the whole tensor's.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from fsdp_compat.fsdp.weights.parts import Part

_WIDTH = 1021  # a prime, so that no column of a weight falls into one sum
_ROWS_AT_ONCE = 256
NOT_FINITE = 1e30


class Sketch(NamedTuple):
    numbers: Any
    shape: tuple[int, ...]
    dtype: Any
    place: Any = None  # the same for replicas

    @property
    def spacing(self) -> float:
        """Of its dtype's values, relative to their size."""
        return torch.finfo(self.dtype).eps if self.dtype.is_floating_point else 0.0


@torch.no_grad()
def sketch(part: Part) -> Sketch:
    dtype = part.local.dtype
    whole = torch.tensor(NOT_FINITE, device="cpu") if part.local.is_meta else part.padded().detach().cpu()
    whole = whole.to_dense() if whole.is_sparse else whole
    flat = (torch.view_as_real(whole) if whole.is_complex() else whole).reshape(-1)
    numbers = np.zeros(_WIDTH)
    for number, piece in enumerate(flat.split(_WIDTH * _ROWS_AT_ONCE)):
        values = np.zeros(-(-len(piece) // _WIDTH) * _WIDTH)
        values[: len(piece)] = piece.double().nan_to_num(NOT_FINITE, NOT_FINITE, -NOT_FINITE).numpy()
        rows = values.reshape(-1, _WIDTH)
        numbers += _signs(number)[: len(rows)] @ rows
    return Sketch(numbers[: max(len(flat), 1)], part.shape, dtype, part.place)


def joined(sketches: list[Sketch]) -> Sketch:
    """The whole tensor's, in two rows: from the first replica of each shard, and from the last."""
    alike = [one for one in sketches if one.numbers.shape == sketches[0].numbers.shape]
    rows = [sum({one.place: one.numbers for one in order}.values()) for order in (reversed(alike), alike)]
    return sketches[0]._replace(numbers=np.stack(rows), place=None)


def size(numbers: Any) -> float:
    return float(np.linalg.norm(numbers))


@functools.cache
def _signs(seed: int) -> Any:
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], _ROWS_AT_ONCE)
    return signs * signs[0] if seed == 0 else signs  # a small tensor is its own sketch
