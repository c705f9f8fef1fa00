"""Decides whether a candidate's tensor is right, wrong, or beyond judging."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bisect_trt import thresholds
from bisect_trt.numerics.chunks import chunks
from bisect_trt.numerics.distance import Distance, Scale, distance, misplaced, scale_of
from bisect_trt.numerics.envelope import Envelope, largest_gap
from bisect_trt.numerics.parts import AxisPart, TensorParts
from bisect_trt.numerics.ranking import row_errors
from bisect_trt.numerics.rounding import MANTISSA_BITS, convert, is_float
from bisect_trt.thresholds import BLIND_ERROR, ENVELOPE_FACTOR, PUSHED_MARGIN

# One rounding to nearest errs by at most half a unit, and by about a fifth on average.
_WORST_ROUNDING, ONE_ROUNDING = 0.5, 0.2
_FEW_TIES = 8  # So few are a large share only of a small tensor, such as one label.
# Given an output's name, its expected value and its actual one: is it good enough?
Judge = Callable[[str, np.ndarray, np.ndarray], bool]


class State(enum.Enum):
    """A tensor is right, wrong in one of three ways, or beyond judging."""

    RIGHT = "right"
    VALUES = "values"  # Further off than rounding explains.
    NON_FINITE = "non-finite"  # NaN or infinity in other places than the reference has them.
    SHAPE = "shape"
    UNJUDGED = "unjudged"  # Rounding alone could give this, but so could a fault.


@dataclass(frozen=True)
class Tolerance:
    atol: float = 0.0
    rtol: float = 0.0

    def __call__(self, name: str, expected: np.ndarray, actual: np.ndarray) -> bool:
        if expected.shape != actual.shape or not (
            is_float(expected.dtype) or expected.dtype.kind in "iu"
        ):
            return np.array_equal(expected, actual)
        if not (self.atol or self.rtol or is_float(expected.dtype)):
            return np.array_equal(expected, actual)  # Large integers do not fit a float.
        wide = ([convert(each, np.float64) for each in pair] for pair in chunks(actual, expected))
        return all(np.isclose(a, b, self.rtol, self.atol, equal_nan=True).all() for a, b in wide)


@dataclass(frozen=True)
class Margin:
    """How many times its noise a tensor may be off: in bulk, and at one element or part."""

    bulk: float = ENVELOPE_FACTOR
    local: float = ENVELOPE_FACTOR
    strict: bool = False  # A fault is known already, so no tie is given the benefit of the doubt.


@dataclass(frozen=True)
class Comparison:
    """One tensor of the candidate's, held against the reference's."""

    state: State
    error: float = 0.0  # Relative L2; for integers, the share of elements that differ.
    noise: float = 0.0  # What rounding alone gives, on the same scale.
    excess: float = 0.0  # How many times over what is allowed. Above 1 is wrong.
    reason: str = ""  # Why it is unjudged.
    reach: float = math.inf  # The relative error from which it would have been wrong.
    local: bool = False  # It is wrong in places only, and right in bulk.
    part: AxisPart | None = None  # Wrong only at its own scale. The numbers above are then its own.
    margin: Margin = Margin()
    slightly: bool = False  # A few integers are a little off, such as a count of boxes.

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
    margin: Margin = Margin(),
    fine_bits: int | None = None,
) -> Comparison:
    """A tensor is wrong if it is further from the reference than `margin` times the envelope.

    An empty envelope allows a single rounding to `bits` of mantissa, so whatever passes without an
    envelope passes with any. A row or channel of small values may also be off by as much as
    rounding a value near 1 to `fine_bits` gives.
    """
    if reference.shape != actual.shape:
        if envelope.unstable:
            return Comparison(State.UNJUDGED, reason="rounding alone changes its shape")
        return Comparison(State.SHAPE, math.inf, excess=math.inf)
    if reference.dtype.kind == "c":
        reference, actual = (np.stack([part.real, part.imag]) for part in (reference, actual))
    if is_float(reference.dtype):
        result = _floats(reference, actual, (bits, fine_bits or bits), envelope, margin)
    else:
        result = _integers(reference, actual, envelope, margin)
    if result.wrong and envelope.unstable and not margin.strict:
        reason = "rounding alone changes which elements it holds"
        return Comparison(State.UNJUDGED, result.error, reason=reason)
    return replace(result, margin=margin)


def fits(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether `dtype` has the range for these values, at both ends."""
    bits = MANTISSA_BITS.get(dtype.name)
    return bits is None or not compare(values, convert(values, dtype), bits).wrong


def _integers(
    reference: np.ndarray, actual: np.ndarray, envelope: Envelope, margin: Margin
) -> Comparison:
    differing = np.asarray(reference != actual)
    if not differing.any():
        return Comparison(State.RIGHT)
    share, count = float(differing.mean()), int(differing.sum())
    noise = 0.0 if envelope.flips is None else float(envelope.flips.mean())
    if envelope.contenders and not envelope.contenders.allow(reference, actual):
        return Comparison(State.VALUES, share, noise, math.inf)
    unexcused = differing if envelope.flips is None else differing & ~envelope.flips
    farthest = largest_gap(reference, actual)
    # A label's number says nothing of how near it is, and rounding moves those by any amount.
    few_steps = 0.0
    if farthest > 1:
        few_steps = thresholds.FEW_STEPS * (float(reference.max()) - float(reference.min()))
    too_far = farthest > thresholds.INTEGER_MARGIN * envelope.worst and envelope.worst <= few_steps
    if int(unexcused.sum()) > envelope.unseen_flips or too_far:
        return Comparison(State.VALUES, share, noise, math.inf)
    usual = envelope.bulk * reference.size
    excess = count / (margin.bulk * usual + margin.local * math.sqrt(usual + 1))
    if margin.strict and excess > 1:
        return Comparison(State.VALUES, share, noise, excess)
    if share > BLIND_ERROR and count > _FEW_TIES:
        return Comparison(State.UNJUDGED, share, noise, reason="most of it hangs on near ties")
    slightly = count <= _FEW_TIES and reference.dtype.kind in "iu"
    slightly = slightly and farthest <= max(1, thresholds.RUINOUS_ERROR * float(reference.max()))
    return Comparison(State.RIGHT, share, noise, slightly=slightly)


def _floats(
    reference: np.ndarray,
    actual: np.ndarray,
    bits: tuple[int, int],
    envelope: Envelope,
    margin: Margin,
) -> Comparison:
    if reference.size and np.isnan(reference.flat[0]) and np.isnan(reference).all():
        return Comparison(State.UNJUDGED, reason="the reference gives only NaN there")
    scale, step = scale_of(reference), 2.0 ** -bits[0]
    apart = distance(reference, actual, scale)
    noise = max(envelope.bulk, ONE_ROUNDING * step)
    if apart.misplaced:
        if envelope.flips is None or (misplaced(reference, actual) & ~envelope.flips).any():
            return Comparison(State.NON_FINITE, math.inf, noise, math.inf)
        reason = "rounding alone makes it NaN or infinite"
        return Comparison(State.UNJUDGED, math.inf, noise, reason=reason)

    found = _as_a_whole(reference, actual, scale, apart, step, envelope, margin)
    if not found.wrong:
        found = _part_by_part(reference, actual, scale, bits, envelope, margin, found)
    if not found.wrong:
        found = _row_by_row(reference, actual, step, envelope, found)
    if found.right and apart.bulk > BLIND_ERROR:
        reason = "rounding alone can move it about as far as its own size"
        return replace(found, state=State.UNJUDGED, reason=reason)
    return found


def _as_a_whole(
    reference: np.ndarray,
    actual: np.ndarray,
    scale: Scale,
    apart: Distance,
    step: float,
    envelope: Envelope,
    margin: Margin,
) -> Comparison:
    """Holds all elements to the envelope, and those that no near tie moves to a narrower one."""

    def held_to(seen: Distance, bulk: float, worst: float, *, ties: bool) -> Comparison:
        noise, worst = max(bulk, ONE_ROUNDING * step), max(worst, _WORST_ROUNDING * step)
        reach, allowed = margin.bulk * noise, margin.local * worst
        if ties:
            if not margin.strict:
                reach = max(reach, PUSHED_MARGIN * envelope.pushed_bulk)
            if envelope.pushed_worst > worst:  # No tie moves an element further than a push does.
                allowed = min(allowed, thresholds.TIE_MARGIN * envelope.pushed_worst)
            allowed = max(allowed, PUSHED_MARGIN * envelope.pushed_worst)
        excess = max(seen.bulk / reach, seen.worst / allowed)
        state, local = State.VALUES if excess > 1 else State.RIGHT, seen.bulk <= reach
        return Comparison(state, apart.bulk, noise, excess, reach=reach, local=local)

    found = held_to(apart, envelope.bulk, envelope.worst, ties=True)
    if envelope.calm is not None and envelope.calm.any():
        calm = distance(reference, np.where(envelope.calm, actual, reference), scale)
        quiet = held_to(calm, envelope.calm_bulk, envelope.calm_worst, ties=False)
        if quiet.wrong and quiet.excess > found.excess:
            return quiet
    return found


def _row_by_row(
    reference: np.ndarray, actual: np.ndarray, step: float, envelope: Envelope, whole: Comparison
) -> Comparison:
    """Below a ranking, a few replaced rows widen the envelope. They excuse no error in the rest."""
    if envelope.typical_rows is None:
        return whole
    for axis, typical in enumerate(envelope.typical_rows.tolist()):
        errors, noise = row_errors(reference, actual, axis), max(typical, ONE_ROUNDING * step)
        if len(errors):
            reach = ENVELOPE_FACTOR * noise
            excess = float(errors[int(thresholds.STAYING_ROWS * len(errors))]) / reach
            if excess > 1:
                return Comparison(State.VALUES, whole.error, noise, excess, reach=reach)
    return whole


def _part_by_part(
    reference: np.ndarray,
    actual: np.ndarray,
    scale: Scale,
    bits: tuple[int, int],
    envelope: Envelope,
    margin: Margin,
    whole: Comparison,
) -> Comparison:
    """Holds each row, column and channel of a tensor that is right as a whole to its own noise."""
    tied = envelope.calm is not None and not envelope.calm.any()
    if (tied and not margin.strict) or (envelope.bulk and envelope.parts is None):
        return whole
    parts = TensorParts(reference, scale, None if tied else envelope.calm)
    sizes = parts.sizes
    if not sizes.any():
        return whole
    measured = np.zeros(len(sizes)) if envelope.parts is None else envelope.parts
    # A sigmoid or a softmax errs near zero by as much as it does near one.
    least = ONE_ROUNDING * 2.0 ** -bits[1] * min(1.0, 1 / scale.typical)
    relative = max(envelope.calm_bulk, ONE_ROUNDING * 2.0 ** -bits[0])
    if tied:  # Then the next tie may fall in any part.
        relative = max(relative, float((measured / np.maximum(sizes, least)).max()))
    noise = np.maximum(parts.noise(measured), np.maximum(relative * sizes, least))
    noise, errors = noise * parts.chance(), parts.errors(actual)
    excess = errors / (margin.local * noise)
    if excess.max() > 1:
        part, wrong = parts.worst(excess)
        size, *norms = (float(np.linalg.norm(each[wrong])) for each in (sizes, errors, noise))
        error, own = (norm / size for norm in norms)
        return Comparison(State.VALUES, error, own, float(excess.max()), local=True, part=part)
    reaches = np.where(sizes > 0, margin.local * noise / np.maximum(sizes, least), 0)
    most = (
        np.quantile(each, thresholds.MOST_PARTS, method="higher") for each in parts.by_axis(reaches)
    )
    return replace(whole, reach=float(max(whole.reach, *most)))
