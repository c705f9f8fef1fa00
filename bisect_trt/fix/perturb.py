"""Inputs near the user's own, so that a fix is not fitted to one sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from bisect_trt.inputs.conform import Slot
from bisect_trt.numerics.rounding import convert, is_float, largest_finite

_JITTER = 0.05


def perturbed(
    feeds: Mapping[str, np.ndarray], slots: Sequence[Slot], seed: int
) -> dict[str, np.ndarray] | None:
    """Zeros, masks and sizes stay as they are. None if nothing can be moved safely."""
    rng = np.random.default_rng(seed)
    moved = {}
    for slot in slots:
        value = feeds[slot.name]
        if value.dtype.kind == "b" and value.size == 1:  # A switch, whose other side counts too.
            moved[slot.name] = np.asarray(value ^ bool(seed % 2))
        elif slot.indexes and value.size > 1:
            others = rng.permutation(value.reshape(-1)).reshape(value.shape)
            moved[slot.name] = np.where(rng.random(value.shape) < 4 * _JITTER, others, value)
        elif is_float(value.dtype) and not slot.mask and holds_measurements(value):
            wide = convert(value, np.float64 if value.itemsize > 4 else np.float32)
            limit = largest_finite(value.dtype)
            with np.errstate(over="ignore"):
                scaled = wide * (1 + _JITTER * rng.uniform(-1, 1, value.shape)).astype(wide.dtype)
            scaled = np.where(np.isfinite(wide), scaled.clip(-limit, limit), wide)
            moved[slot.name] = convert(scaled, value.dtype)
    return {**feeds, **moved} if moved else None


def holds_measurements(value: np.ndarray) -> bool:
    """A few whole numbers are sizes or scales, and nothing but 0 and 1 is a mask."""
    wide = convert(value, np.float32)
    few_whole = value.size <= 8 and (wide == np.rint(wide)).all()
    return not few_whole and not ((wide == 0) | (wide == 1)).all()
