"""How far one tensor lies from another, in bulk and at its worst element."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bisect_trt.thresholds import MASK_MAGNITUDE

_CHUNK = 1 << 18
_TINY = 1e-30


@dataclass(frozen=True)
class Distance:
    bulk: float  # Relative L2, over the elements that are finite in both.
    worst: float  # The largest element error, relative to that element plus a typical one.
    misplaced: int  # Elements where NaN or infinity is not the same in both.


def typical_magnitude(reference: np.ndarray) -> float:
    """The RMS, without mask values such as -1e9, which would drown every real error."""
    flat = reference.reshape(-1)
    stride = flat.size // _CHUNK | 1
    sample = np.abs(flat[::stride].astype(np.float64))
    if not sample.any():
        sample = np.abs(flat[flat != 0][:_CHUNK].astype(np.float64))
    sample = sample[np.isfinite(sample)]
    ordinary = sample[sample < MASK_MAGNITUDE]
    if np.count_nonzero(ordinary) * 20 > sample.size:
        sample = ordinary
    with np.errstate(over="ignore"):
        return max(float(np.sqrt(np.mean(sample**2))) if sample.size else 0.0, _TINY)


def misplaced(reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
    finite = np.isfinite(reference) & np.isfinite(actual)
    return ~(finite | (reference == actual) | (np.isnan(reference) & np.isnan(actual)))


def element_errors(reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Flat and signed, on the scale of `Distance.worst`. A misplaced non-finite is infinity."""
    typical = typical_magnitude(reference)
    errors = np.empty(reference.size, np.float32)
    with np.errstate(all="ignore"):
        for start, expected, got in _chunks(reference, actual):
            part = np.nan_to_num((got - expected) / (np.abs(expected) + typical), nan=0.0)
            part = part.clip(-1e30, 1e30)
            part[misplaced(expected, got)] = np.inf
            errors[start : start + part.size] = part
    return errors


def distance(reference: np.ndarray, actual: np.ndarray) -> Distance:
    typical = typical_magnitude(reference)
    error = signal = worst = 0.0
    wrong = 0
    with np.errstate(all="ignore"):
        for _, expected, got in _chunks(reference, actual):
            difference = got - expected
            finite = np.isfinite(difference)
            if not finite.all():
                wrong += int(misplaced(expected, got).sum())
                expected, difference = expected[finite], difference[finite]
            if difference.size:
                error += float(np.square(difference).sum())
                signal += float(np.square(expected).sum())
                worst = max(worst, float((np.abs(difference) / (np.abs(expected) + typical)).max()))
    return Distance((error / max(signal, _TINY**2)) ** 0.5, worst, wrong)


def _chunks(
    reference: np.ndarray, actual: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Float64 a piece at a time, so that a large tensor is never copied whole."""
    expected, got = reference.reshape(-1), actual.reshape(-1)
    for start in range(0, expected.size, _CHUNK):
        piece = slice(start, start + _CHUNK)
        yield start, expected[piece].astype(np.float64), got[piece].astype(np.float64)
