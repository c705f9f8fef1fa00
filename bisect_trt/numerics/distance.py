"""How far one tensor lies from another, in bulk and at its worst element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.chunks import chunks
from bisect_trt.thresholds import FILL_GAP, FILL_SPREAD, MASK_MAGNITUDE

_SAMPLE = 1 << 18
_TINY = 1e-30
_Sizes = Callable[[float], Iterable[np.ndarray]]  # The magnitudes below a limit, in chunks.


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

    @property
    def suits_float32(self) -> bool:
        """Whether FP32, which is twice as quick, has the range to square any error that counts."""
        return 1e-6 < self.typical < 1e12


def scale_of(reference: np.ndarray) -> Scale:
    flat = reference.reshape(-1)
    sample = np.abs(flat[:: flat.size // _SAMPLE | 1].astype(np.float64))
    peak = sample.max(initial=0)

    def sampled(limit: float) -> Iterable[np.ndarray]:
        return [sample if peak < limit else sample[sample < limit]]

    def every(limit: float) -> Iterable[np.ndarray]:
        sizes = (np.abs(chunk.astype(np.float64)) for (chunk,) in chunks(flat))
        return (each[each < limit] for each in sizes)

    below = sampled
    if (
        sample.size < flat.size
        and sum(map(np.count_nonzero, below(_fill_from(below, alone=True)))) < 64
    ):
        below = every  # A sample can miss the few values that are no fill or zero.
    fill_from, squares, count = _fill_from(below), 0.0, 0
    with np.errstate(over="ignore"):
        for ordinary in below(fill_from):
            squares, count = squares + float(np.square(ordinary).sum()), count + ordinary.size
    return Scale(max(math.sqrt(squares / max(count, 1)), _TINY), fill_from)


def _fill_from(below: _Sizes, *, alone: bool = False) -> float:
    """Fills are huge or nearly equal, and far above all else. `alone`: there may be no other."""
    found = math.inf
    for share, least in ((0.0, MASK_MAGNITUDE), (1.0, 0.0)):
        peak = max((sizes.max(initial=0) for sizes in below(found)), default=0)
        limit = (1 - FILL_SPREAD) * max(share * peak, least)
        rest, lowest, filled = 0.0, math.inf, 0
        if peak >= limit:
            for sizes in below(found):
                fills = sizes[sizes >= limit]
                rest = max(rest, (sizes * (sizes < limit)).max(initial=0))
                lowest, filled = min(lowest, fills.min(initial=math.inf)), filled + fills.size
        if filled > share and (rest or alone) and lowest > FILL_GAP * max(rest, 1.0):
            found = float(lowest) / 2
    return found


def misplaced(reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
    if actual.dtype == np.float16:  # NumPy would widen it again for each step.
        actual = actual.astype(np.float32)
    finite = np.isfinite(reference) & np.isfinite(actual)
    return ~(finite | (reference == actual) | (np.isnan(reference) & np.isnan(actual)))


def element_errors(reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Flat and signed, on the scale of `Distance.worst`. A misplaced non-finite is infinity."""
    typical = scale_of(reference).typical
    errors = np.empty(reference.size, np.float32)
    for out, expected, got in chunks(errors, reference, actual):
        out[:] = errors_of_chunk(expected, got, typical)
    return errors


@np.errstate(all="ignore")
def errors_of_chunk(reference: np.ndarray, actual: np.ndarray, typical: float) -> np.ndarray:
    expected, got = reference.astype(np.float64), actual.astype(np.float64)
    errors = (got - expected) / (np.abs(expected) + typical)
    if not np.abs(errors).max() <= 1e30:
        errors = np.nan_to_num(errors, nan=0.0).clip(-1e30, 1e30)
        errors[misplaced(expected, got)] = np.inf
    return errors.astype(np.float32)


@np.errstate(all="ignore")
def distance(reference: np.ndarray, actual: np.ndarray, scale: Scale | None = None) -> Distance:
    scale = scale or scale_of(reference)
    narrow = scale.suits_float32 and reference.dtype == np.float32 and actual.dtype.char in "ef"
    error = signal = worst = 0.0
    wrong = 0
    for expected, got in chunks(reference, actual):
        if narrow:
            got = got.astype(np.float32, copy=False)
            if np.isnan(got[0]) and np.isnan(got).all():  # As it is behind an overflow.
                wrong += got.size - int(np.count_nonzero(np.isnan(expected)))
                continue
        found = _measure(expected, got, scale) if narrow else None
        if found is None or not math.isfinite(sum(found)):
            expected, got = expected.astype(np.float64), got.astype(np.float64)
            finite = np.isfinite(got - expected)
            if not finite.all():
                wrong += int(misplaced(expected, got).sum())
                expected, got = expected[finite], got[finite]
            found = _measure(expected, got, scale)
        error, signal, worst = error + found[0], signal + found[1], max(worst, found[2])
    return Distance((error / max(signal, _TINY**2)) ** 0.5, worst, wrong)


def _measure(expected: np.ndarray, got: np.ndarray, scale: Scale) -> tuple[float, float, float]:
    """The summed squares of the errors and of the values, and the worst error."""
    sizes, difference = np.abs(expected), np.abs(got - expected)
    worst = float((difference / (sizes + scale.typical)).max(initial=0))
    if scale.fill_from < math.inf:
        sizes, difference = (each[sizes < scale.fill_from] for each in (sizes, difference))
    return float(np.square(difference).sum()), float(np.square(sizes).sum()), worst
