"""Goes through tensors a chunk at a time, so that no temporary is as large as they are."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

_ELEMENTS = 1 << 16  # A few chunks stay in a core's own cache.


def chunks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The same elements of each, flat."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _ELEMENTS):
        yield [each[start : start + _ELEMENTS] for each in flat]


def blocks(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Chunks that keep every axis, as a slice for each."""
    steps = [max(_ELEMENTS // max(math.prod(shape[a + 1 :]), 1), 1) for a in range(len(shape))]
    for place in np.ndindex(*(-(-size // step) for size, step in zip(shape, steps, strict=True))):
        yield tuple(
            slice(at * step, (at + 1) * step) for at, step in zip(place, steps, strict=True)
        )


def identical(one: np.ndarray, other: np.ndarray) -> bool:
    """Bit for bit."""
    return one.shape == other.shape and all(
        ours.tobytes() == theirs.tobytes() for ours, theirs in chunks(np.asarray(one), other)
    )
