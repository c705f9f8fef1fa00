"""How much of a tensor is an offset, such as a unit's zero point, that no product has rounded."""

from __future__ import annotations

import math

import numpy as np

from bisect_trt.thresholds import OFFSET_DOMINATES

_SIDE, _ELEMENTS = 16, 1 << 14  # Of the sample that is looked at.


def offset_bits(tensor: np.ndarray, added: np.ndarray | None = None) -> int:
    """The leading bits that a dominant offset takes up. `added` is a constant known to be in it."""
    if not tensor.size or not tensor.ndim or tensor.dtype.char not in "fd":
        return 0
    corner = _corner(tensor.shape)
    sample = tensor[corner].astype(np.float64)
    if not np.isfinite(sample).all():
        return 0
    offsets = [sample.mean(axis, keepdims=True) for axis in range(sample.ndim)]
    if added is not None:
        offsets.append(np.broadcast_to(added, tensor.shape)[corner])
    size = _length(sample)
    # Next to no spread along an axis means copies, or a single row, and shows no offset.
    spreads = [_length(sample - offset) for offset in offsets]
    spread = min((each for each in spreads if each > 1e-7 * size), default=size)
    if size <= OFFSET_DOMINATES * spread:
        return 0
    return math.ceil(math.log2(size / spread / OFFSET_DOMINATES))


def _length(values: np.ndarray) -> float:
    """NumPy's own norm wakes a BLAS thread on every core, and those spin long after it ends."""
    with np.errstate(over="ignore"):
        return math.sqrt(np.square(values).sum())


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    steps = [1] * len(shape)
    for axis in np.argsort(shape)[::-1]:
        if math.prod(-(-size // step) for size, step in zip(shape, steps, strict=True)) > _ELEMENTS:
            steps[axis] = max(shape[axis] // _SIDE, 1)
    return tuple(slice(None, None, step) for step in steps)
