"""Inputs near the user's own, so that a fix is not fitted to one sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from bisect_trt.inputs.conform import Slot
from bisect_trt.numerics.rounding import convert, is_float, largest_finite

_JITTER = 0.05
_SHARE_OF_IDS = 0.15
_FEWEST_IDS = 9  # Fewer integers may be a shape.
_SHORTEST_SIGNAL = 32  # A shorter axis more likely holds unlike quantities than time or space.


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
        elif is_float(value.dtype) and not slot.mask and _holds_measurements(value):
            wide = convert(value, np.float64 if value.itemsize > 4 else np.float32)
            limit = largest_finite(value.dtype)
            with np.errstate(over="ignore"):
                scaled = wide * (1 + _JITTER * rng.uniform(-1, 1, value.shape)).astype(wide.dtype)
            scaled = np.where(np.isfinite(wide), scaled.clip(-limit, limit), wide)
            moved[slot.name] = convert(scaled, value.dtype)
    return {**feeds, **moved} if moved else None


def varied(
    feeds: Mapping[str, np.ndarray],
    donor: Mapping[str, np.ndarray],
    slots: Sequence[Slot],
    rng: np.random.Generator,
) -> dict[str, np.ndarray] | None:
    """Another input of the same kind: with some other tokens, or with a piece of the `donor`.

    No value leaves the samples' range. None if no input holds tokens or a signal.
    """
    changed = {}
    for slot in slots:
        value, other = feeds[slot.name], donor[slot.name]
        if slot.indexes and _holds_tokens(value):
            changed[slot.name] = _with_other_tokens(value, rng)
        elif is_float(value.dtype) and not slot.mask and _holds_signal(value):
            changed[slot.name] = _spliced(value, other, rng)
    return {**feeds, **changed} if changed else None


def _with_other_tokens(value: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A vocabulary lists its common tokens first, so low ids are drawn far more often."""
    least, most = int(value.min()), int(value.max())
    others = least + ((most - least + 1) ** rng.random(value.shape)).astype(np.int64)
    return np.where(rng.random(value.shape) < _SHARE_OF_IDS, others.astype(value.dtype), value)


def _spliced(value: np.ndarray, donor: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A quarter of the longest axis comes from any place in the donor."""
    if donor.shape != value.shape:
        donor = value
    axis = max(reversed(range(value.ndim)), key=value.shape.__getitem__)
    size = value.shape[axis]
    here, there = ((start + np.arange(size // 4)) % size for start in rng.integers(size, size=2))
    spliced = value.copy()
    np.moveaxis(spliced, axis, 0)[here] = np.moveaxis(donor, axis, 0)[there]
    return spliced


def _holds_tokens(value: np.ndarray) -> bool:
    """Positions count up, and segment ids take few values."""
    if value.dtype.kind not in "iu" or value.size < _FEWEST_IDS:
        return False
    return len(np.unique(value)) > 2 and not np.isin(np.diff(value), (0, 1)).all()


def _holds_signal(value: np.ndarray) -> bool:
    return max(value.shape, default=0) >= _SHORTEST_SIGNAL and _holds_measurements(value)


def _holds_measurements(value: np.ndarray) -> bool:
    """A few whole numbers are sizes or scales, and nothing but 0 and 1 is a mask."""
    wide = convert(value, np.float32)
    few_whole = value.size <= 8 and (wide == np.rint(wide)).all()
    return not few_whole and not ((wide == 0) | (wide == 1)).all()
