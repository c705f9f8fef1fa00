"""How far one tensor lies from another, in bulk and at its worst element."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bisect_trt.thresholds import FILL_GAP, FILL_SPREAD, MASK_MAGNITUDE

_CHUNK = 1 << 18
_TINY = 1e-30


@dataclass(frozen=True)
class Distance:
    bulk: float  # Relative L2, over the elements that are finite in both and no fill value.
    worst: float  # The largest element error, relative to that element plus a typical one.
    misplaced: int  # Elements where NaN or infinity is not the same in both.


@dataclass(frozen=True)
class Scale:
    """How large a tensor's values are. Fill values, such as a mask's -1e9, carry no scale."""

    typical: float  # The RMS of the others.
    fill_from: float = math.inf


def scale_of(reference: np.ndarray) -> Scale:
    flat = reference.reshape(-1)
    sizes = _finite_sizes(flat[:: flat.size // _CHUNK | 1])
    if sizes.size < flat.size and np.count_nonzero(sizes[sizes < _fill_from(sizes, True)]) < 64:
        sizes = _finite_sizes(flat)  # A sample can miss the few values that are no fill or zero.
    fill_from = _fill_from(sizes)
    ordinary = sizes[sizes < fill_from]
    with np.errstate(over="ignore"):
        typical = float(np.sqrt(np.mean(ordinary**2))) if ordinary.size else 0.0
    return Scale(max(typical, _TINY), fill_from)


def _finite_sizes(values: np.ndarray) -> np.ndarray:
    sizes = np.abs(values.astype(np.float64))
    return sizes[np.isfinite(sizes)]


def _fill_from(sizes: np.ndarray, alone: bool = False) -> float:
    """Fills are huge or nearly equal, and far above all else. `alone`: there may be no other."""
    found = math.inf
    for share, least in ((0.0, MASK_MAGNITUDE), (1.0, 0.0)):
        sizes = sizes[sizes < found]
        limit = (1 - FILL_SPREAD) * max(share * sizes.max(initial=0), least)
        rest = sizes[sizes < limit].max(initial=0)
        filled = sizes[sizes >= limit]
        enough = filled.size > share and (rest or alone)
        if enough and filled.min() > FILL_GAP * max(rest, 1.0):
            found = float(filled.min()) / 2
    return found


def misplaced(reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
    finite = np.isfinite(reference) & np.isfinite(actual)
    return ~(finite | (reference == actual) | (np.isnan(reference) & np.isnan(actual)))


def element_errors(reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Flat and signed, on the scale of `Distance.worst`. A misplaced non-finite is infinity."""
    typical = scale_of(reference).typical
    errors = np.empty(reference.size, np.float32)
    with np.errstate(all="ignore"):
        for start, expected, got in _chunks(reference, actual):
            part = np.nan_to_num((got - expected) / (np.abs(expected) + typical), nan=0.0)
            part = part.clip(-1e30, 1e30)
            part[misplaced(expected, got)] = np.inf
            errors[start : start + part.size] = part
    return errors


def distance(reference: np.ndarray, actual: np.ndarray, scale: Scale | None = None) -> Distance:
    scale = scale or scale_of(reference)
    error = signal = worst = 0.0
    wrong = 0
    with np.errstate(all="ignore"):
        for _, expected, got in _chunks(reference, actual):
            difference = np.abs(got - expected)
            finite = np.isfinite(difference)
            if not finite.all():
                wrong += int(misplaced(expected, got).sum())
                expected, difference = expected[finite], difference[finite]
            sizes = np.abs(expected)
            worst = max(worst, float((difference / (sizes + scale.typical)).max(initial=0)))
            if scale.fill_from < math.inf:
                sizes, difference = (each[sizes < scale.fill_from] for each in (sizes, difference))
            error += float(np.square(difference).sum())
            signal += float(np.square(sizes).sum())
    return Distance((error / max(signal, _TINY**2)) ** 0.5, worst, wrong)


def _chunks(
    reference: np.ndarray, actual: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Float64 a piece at a time, so that a large tensor is never copied whole."""
    expected, got = reference.reshape(-1), actual.reshape(-1)
    for start in range(0, expected.size, _CHUNK):
        piece = slice(start, start + _CHUNK)
        yield start, expected[piece].astype(np.float64), got[piece].astype(np.float64)
