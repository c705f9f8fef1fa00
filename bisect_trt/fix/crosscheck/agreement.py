"""Whether two results of equal formulas agree.

The original's own error is no fault of the new nodes. It is measured, by how far the original's
results move when the last bits of its inputs do.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bisect_trt.fix.crosscheck.values import HUGE
from bisect_trt.numerics.rounding import convert, is_float, largest_finite

_NUDGE = 2.0**-22  # Two to four steps of FP32.
_DRIFT = 2.0**-16  # Five of them stay well below what the comparison allows anyway.
_TIMES_THE_NUDGE = 8  # A few nudges show less than the worst that rounding can do.
_MOST_NEAR_TIES = 0.01  # The share of a quantiser's results that may round to the other level.


def nudged(value: np.ndarray, seed: int) -> np.ndarray:
    """Equal values move alike, so a tie stays one.

    An infinity becomes a huge number: a result that is not the limit is only the kernel's whim.
    """
    if value.dtype.kind != "f" or not value.size:
        return value
    bounded = np.nan_to_num(value, posinf=HUGE, neginf=-HUGE)
    distinct, places = np.unique(bounded, return_inverse=True)
    moved = distinct * (1 + _NUDGE * np.random.default_rng(seed).uniform(-1, 1, distinct.size))
    # Separate nudges average out in a long sum. Its rounding shows when a common offset moves.
    moved[distinct != 0] += seed * _DRIFT * np.median(bounded)
    return convert(moved, value.dtype)[places.reshape(-1)].reshape(value.shape)


def differs(
    expected: np.ndarray,
    found: np.ndarray,
    nearby: Sequence[np.ndarray],
    bits: int,
    *,
    quantised: bool = False,
) -> bool:
    """`nearby` are the original's results on nudged inputs."""
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return True
    nearby = [run for run in nearby if run.shape == expected.shape]
    if is_float(expected.dtype):
        return _floats_differ(expected, found, nearby, bits)
    wrong = np.count_nonzero(expected != found)
    if quantised and wrong <= 1 + _MOST_NEAR_TIES * expected.size:
        if np.abs(expected.astype(np.int64) - found.astype(np.int64)).max(initial=0) <= 1:
            return False
    unsteady = max((np.count_nonzero(run != expected) for run in nearby), default=0)
    return bool(wrong > _TIMES_THE_NUDGE * unsteady)


def _floats_differ(
    expected: np.ndarray, found: np.ndarray, nearby: Sequence[np.ndarray], bits: int
) -> bool:
    largest = largest_finite(expected.dtype)  # Some kernels give it in place of an infinity.
    expected, found = (
        each.astype(np.float64).clip(-largest, largest) for each in (expected, found)
    )
    if np.all(np.abs(expected) == largest):
        return not np.array_equal(expected, found)

    finite = np.abs(expected) < largest
    rounding = 2.0**-bits * np.abs(expected[finite]).max(initial=0)
    moved = np.zeros(expected.shape)
    for run in nearby:
        moved = np.maximum(moved, np.abs(run.astype(np.float64) - expected))

    # How far an infinity or a NaN spreads hangs on the order of sums. It may go twice as far.
    lost = finite & ~(np.abs(found) < largest)
    if np.count_nonzero(lost & (moved <= rounding)) > np.count_nonzero(~finite):
        return True
    compared = finite & ~lost & np.isfinite(moved)
    allowed = max(rounding, _TIMES_THE_NUDGE * moved[compared].max(initial=0))
    return bool(np.any(np.abs(found[compared] - expected[compared]) > allowed))
