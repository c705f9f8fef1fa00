"""Decides whether a candidate's tensor is right, wrong, or beyond judging."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.distance import distance, misplaced
from bisect_trt.numerics.envelope import Envelope
from bisect_trt.numerics.rounding import MANTISSA_BITS, convert, is_float
from bisect_trt.thresholds import BLIND_ERROR, ENVELOPE_FACTOR, PUSHED_MARGIN


class State(enum.Enum):
    RIGHT = "right"
    VALUES = "values"
    NON_FINITE = "non-finite"
    SHAPE = "shape"
    UNJUDGED = "unjudged"


@dataclass(frozen=True)
class Tolerance:
    atol: float = 0.0
    rtol: float = 0.0

    def __call__(self, name: str, expected: np.ndarray, actual: np.ndarray) -> bool:
        if expected.shape != actual.shape or not is_float(expected.dtype):
            return np.array_equal(expected, actual)
        wide = convert(actual, np.float64), convert(expected, np.float64)
        return bool(np.isclose(*wide, self.rtol, self.atol, equal_nan=True).all())


@dataclass(frozen=True)
class Comparison:
    state: State
    error: float = 0.0  # Relative L2; for integers, the share of elements that differ.
    noise: float = 0.0  # What rounding alone gives, on the same scale.
    excess: float = 0.0  # How many times over what is allowed. Above 1 is wrong.
    reason: str = ""  # Why it is unjudged.

    @property
    def wrong(self) -> bool:
        return self.state in (State.VALUES, State.NON_FINITE, State.SHAPE)

    @property
    def right(self) -> bool:
        return self.state is State.RIGHT


def compare(
    reference: np.ndarray,
    actual: np.ndarray,
    bits: int,
    envelope: Envelope = Envelope(),  # noqa: B008
) -> Comparison:
    """An empty envelope allows one rounding only, so what passes without one passes with any."""
    if reference.shape != actual.shape:
        if envelope.unstable:
            return Comparison(State.UNJUDGED, reason="rounding alone changes its shape")
        return Comparison(State.SHAPE, math.inf, excess=math.inf)
    if reference.dtype.kind == "c":
        reference, actual = (np.stack([part.real, part.imag]) for part in (reference, actual))
    if is_float(reference.dtype):
        result = _floats(reference, actual, bits, envelope)
    else:
        result = _exact(reference, actual, envelope)
    if result.wrong and envelope.unstable:
        reason = "rounding alone changes which elements it holds"
        return Comparison(State.UNJUDGED, result.error, reason=reason)
    return result


def fits(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether `dtype` has the range for these values, at both ends."""
    bits = MANTISSA_BITS.get(dtype.name)
    return bits is None or not compare(values, convert(values, dtype), bits).wrong


def _exact(reference: np.ndarray, actual: np.ndarray, envelope: Envelope) -> Comparison:
    differing = np.asarray(reference != actual)
    if not differing.any():
        return Comparison(State.RIGHT)
    share = float(differing.mean())
    noise = 0.0 if envelope.flips is None else float(envelope.flips.mean())
    unexcused = differing if envelope.flips is None else differing & ~envelope.flips
    if int(unexcused.sum()) > envelope.unseen_flips:
        return Comparison(State.VALUES, share, noise, math.inf)
    if share > BLIND_ERROR and differing.sum() > 8:
        return Comparison(State.UNJUDGED, share, noise, reason="most of it hangs on near ties")
    return Comparison(State.RIGHT, share, noise)


def _floats(
    reference: np.ndarray,
    actual: np.ndarray,
    bits: int,
    envelope: Envelope,
) -> Comparison:
    if reference.size and np.isnan(reference.flat[0]) and np.isnan(reference).all():
        return Comparison(State.UNJUDGED, reason="the reference gives only NaN there")
    apart = distance(reference, actual)
    # One rounding to nearest errs by at most half a unit, and by about a fifth on average.
    noise = max(envelope.bulk, 0.2 * 2.0**-bits)
    if apart.misplaced:
        if envelope.flips is None or (misplaced(reference, actual) & ~envelope.flips).any():
            return Comparison(State.NON_FINITE, math.inf, noise, math.inf)
        reason = "rounding alone makes it NaN or infinite"
        return Comparison(State.UNJUDGED, math.inf, noise, reason=reason)

    worst_noise = max(envelope.worst, 0.5 * 2.0**-bits)
    excess = max(
        apart.bulk / max(ENVELOPE_FACTOR * noise, PUSHED_MARGIN * envelope.pushed_bulk),
        apart.worst / max(ENVELOPE_FACTOR * worst_noise, PUSHED_MARGIN * envelope.pushed_worst),
    )
    if excess > 1:
        return Comparison(State.VALUES, apart.bulk, noise, excess)
    if apart.bulk > BLIND_ERROR:
        reason = "rounding alone can move it about as far as its own size"
        return Comparison(State.UNJUDGED, apart.bulk, noise, excess, reason)
    return Comparison(State.RIGHT, apart.bulk, noise, excess)
