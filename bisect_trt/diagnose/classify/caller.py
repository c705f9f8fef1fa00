"""Makes each of a caller's usual mistakes on the reference, to see which gives the user's values.

A mistake counts only if it gives every one of their outputs, and more digits of them than chance or
an engine's fault would.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.classify.mistakes import Misreading, Mistakes, mistaken_feeds, readings
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reproduce.actual import ActualOutputs, in_precision
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.whole_model import Feeds
from bisect_trt.errors import InconclusiveError
from bisect_trt.numerics.distance import distance, element_errors
from bisect_trt.numerics.rounding import convert, is_float
from bisect_trt.numerics.symptom import Match
from bisect_trt.thresholds import MISTAKE_DIGITS, MISTAKE_FACTOR
from bisect_trt.trial import Trial

_MOST_PASSES = 48  # Of the reference. An image model needs about fifteen.
_FINEST = 2.0**-24  # An FP32 value has no more digits to match.


@dataclass(frozen=True)
class Explanation:
    mistakes: Mistakes
    digits: float  # Of the user's values, that it gives and the right call does not.
    error: float  # What is left, in the worst output.


@dataclass(frozen=True, eq=False)
class CallerMistake(Fault):
    """Its observation is of the user's values."""

    explanations: tuple[Explanation, ...] = ()  # Each would do. The simplest is first.
    our_build_right: bool = False
    unhonoured: tuple[str, ...] = ()


@dataclass(frozen=True)
class Inquiry:
    """What came of trying the mistakes. All but `fault` are signs, which name nobody."""

    fault: CallerMistake | None = None
    tried: bool = False
    lookalike: Mistakes = ()  # They give those values, but so could a kernel that is at fault.
    out_of_range: str = ""  # The reference gives those values when held to this precision.
    as_for_zeros: bool = False  # It gives them for inputs that are all zero.
    all_zero: bool = False
    right_rows: int = 0  # These first rows of the batch are right, and no others.


@np.errstate(all="ignore")  # Misread bytes are any number at all.
def find_mistake(actual: ActualOutputs | None) -> Inquiry:
    if (
        actual is None
        or actual.criterion is Criterion.MET
        or actual.same
        or not (wanted := _suspect(actual))
    ):
        return Inquiry()
    actual.trial.listener.step("try a caller's mistakes")
    theirs = actual.observation.tensors
    if not any(theirs[name].any() for name in wanted):
        return Inquiry(all_zero=True)
    if precision := _out_of_range(actual):
        return Inquiry(out_of_range=precision)
    # An engine that loses a tensor gives these values too, as does any mistake that wipes one.
    zeros = {name: np.zeros_like(value) for name, value in actual.trial.experiment.feeds.items()}
    if _explain(actual, (), zeros):
        return Inquiry(as_for_zeros=True)

    found = [each for pair in _candidates(actual) if (each := _explain(actual, *pair))]
    if not (found := [e for e in found if e.mistakes and e.digits >= MISTAKE_DIGITS]):
        return Inquiry(tried=True, right_rows=_right_rows(actual))
    ours, unhonoured = actual.ours, actual.model.problem.unhonoured
    right = ours is not None and not ours.unjudged
    proven, found = right and not unhonoured, _simplest(found)
    if not proven and any(all(m.like_a_fault for m in each.mistakes) for each in found):
        return Inquiry(tried=True, lookalike=found[0].mistakes)
    fault = CallerMistake(actual.trial, "caller", proven=proven)
    fault = dataclasses.replace(
        fault,
        observation=actual.observation,
        explanations=tuple(found),
        our_build_right=right,
        unhonoured=unhonoured,
    )
    return Inquiry(fault, tried=True)


def _suspect(actual: ActualOutputs) -> list[str]:
    """Wrong outputs, and those so far off that only a noisy model's envelope excuses them."""
    observed = actual.observation
    far = {*observed.symptom.wrong, *(n for n, found in observed.doubtful.items() if found.error)}
    return [name for name in observed.comparisons if name in far]


def _simplest(found: list[Explanation]) -> list[Explanation]:
    """Those with the fewest mistakes, less any that names more tensors than it needs."""
    fewest = min(len(each.mistakes) for each in found)
    parts = {
        each: {(mistake.kind, name) for mistake in each.mistakes for name in mistake.tensors}
        for each in found
        if len(each.mistakes) == fewest
    }
    return [each for each in parts if not any(other < parts[each] for other in parts.values())]


def _candidates(actual: ActualOutputs) -> Iterator[tuple[Mistakes, Feeds]]:
    """Each mistaken set of inputs once, and then the right one, for mistakes in reading."""
    feeds, seen = actual.trial.experiment.feeds, set()

    def is_new(changed: Feeds) -> bool:
        key = frozenset(
            (name, value.shape, hashlib.sha256(value.tobytes()).digest())
            for name, value in changed.items()
            if not np.array_equal(value, feeds[name])
        )
        new = bool(key) and key not in seen
        seen.add(key)
        return new

    yield from itertools.islice((c for c in mistaken_feeds(actual) if is_new(c[1])), _MOST_PASSES)
    yield (), {}


def _explain(actual: ActualOutputs, mistakes: Mistakes, changed: Feeds) -> Explanation | None:
    feeds = {**actual.trial.experiment.feeds, **changed}
    trial = actual.trial.but(feeds=feeds) if changed else actual.trial
    try:
        return _explain_outputs(actual, mistakes, trial, misread=bool(mistakes) or not changed)
    except InconclusiveError:  # The reference may die of such inputs.
        if trial.context.deadline("reference") <= 0:
            raise
        return None


def _explain_outputs(
    actual: ActualOutputs, mistakes: Mistakes, trial: Trial, *, misread: bool
) -> Explanation | None:
    """A caller who feeds in the wrong way may read in that way too, but not in yet another."""
    results, suspect = trial.expected.values(trial.outputs), _suspect(actual)
    kinds = {mistake.kind for mistake in mistakes}
    digits, errors, sources = 0.0, [0.0], []
    for name, before in actual.observation.comparisons.items():
        if name not in suspect and not before.right:
            continue  # Nothing can be said of it.
        if name not in results:
            return None
        ways = [Misreading((), name, actual.observation.tensors[name].reshape(-1))]
        if misread and name in suspect:
            for way in readings(actual, name, results):
                if not kinds or all(each.kind in kinds for each in way.mistakes):
                    ways.append(way)
        fits = [(way, fit) for way in ways if (fit := _fit(actual, name, way, trial, results))]
        if not fits:
            return None
        way, (gained, error) = max(fits, key=lambda pair: (pair[1][0] > 0, -len(pair[0].mistakes)))
        if before.wrong and not gained:
            return None
        mistakes, digits = (*mistakes, *way.mistakes), digits + gained
        errors.append(error)
        sources.append(way.source)
    # Two outputs with one tensor's values are no swap.
    distinct = len(set(sources)) == len(sources)
    return Explanation(_merged(mistakes), digits, max(errors)) if distinct and digits else None


def _fit(
    actual: ActualOutputs,
    name: str,
    way: Misreading,
    trial: Trial,
    results: Mapping[str, np.ndarray],
) -> tuple[float, float] | None:
    """The digits that this reading accounts for and the error that it leaves, if it is right."""
    result, given = results[way.source], actual.observation.tensors[name].reshape(-1)
    right = actual.trial.expected.values([name])[name].reshape(-1)
    count, kinds = min(result.size, way.values.size), {each.kind for each in way.mistakes}
    if not count or (not kinds and count < min(result.size, right.size)):
        return None
    read, wanted = convert(way.values[:count], result.dtype), result.reshape(-1)[:count]
    if not is_float(result.dtype) and not np.array_equal(read, way.values[:count]):
        return None

    # The part of their output that this reading is about, and the zeros that the engine left after.
    part = min(right.size, given.size if "element type" in kinds else count)
    unwritten = kinds <= {"first row"} and read.any() and not given[part:].any()
    zeros = int(np.count_nonzero(right[part:])) if unwritten else 0
    right, given = right[:part], given[:part]
    error, before = _error(wanted, read), _error(right, given)
    if name in _suspect(actual) and not zeros and error * MISTAKE_FACTOR > before:
        return None  # Before the reference is asked for an envelope.
    whole = np.concatenate([read, result.reshape(-1)[count:]]).reshape(result.shape)
    found = trial.expected.judge({way.source: whole})[way.source]
    if not found.right:
        return None

    # An exact zero is a digit's worth of luck in a float, and a bit's worth in an integer.
    digits = zeros * (1 if is_float(right.dtype) else math.log10(2))
    if before > MISTAKE_FACTOR * max(error, found.noise):
        gained = _float_digits if is_float(result.dtype) else _integer_digits
        digits += gained(right, given, wanted, read)
    return digits, error


def _error(right: np.ndarray, given: np.ndarray) -> float:
    if not is_float(right.dtype):
        return float(np.mean(right != given)) if right.size else 0.0
    apart = distance(right, given)
    return math.inf if apart.misplaced else apart.bulk


def _float_digits(
    right: np.ndarray, given: np.ndarray, wanted: np.ndarray, read: np.ndarray
) -> float:
    """NaN counts for nothing and equal values for one, since any fault can give those."""
    left = max(float(np.abs(element_errors(wanted, read)).max()), _FINEST)
    off = np.abs(element_errors(right, given))
    moved = (off > MISTAKE_FACTOR * left) & np.isfinite(off)
    first = np.unique(convert(given[moved], np.float64), return_index=True)[1]
    each = np.sort(np.log10(np.maximum(np.minimum(off[moved][first], 1) / left, 1)))
    each = each[: np.unique(read[np.isfinite(read)]).size]
    return float(each[:-1].sum() if each.size > 1 else each.sum())  # Probabilities add up to one.


def _integer_digits(
    right: np.ndarray, given: np.ndarray, wanted: np.ndarray, read: np.ndarray
) -> float:
    """The commonest value counts for nothing, since a broken model often gives one label."""
    values, counts = np.unique(given, return_counts=True)
    moved = np.count_nonzero((given != right) & (given != values[counts.argmax()]))
    moved = min(moved, read.size - np.unique(read, return_counts=True)[1].max())
    sure = moved - MISTAKE_FACTOR * np.count_nonzero(wanted != read)
    return max(sure, 0) * math.log10(max(values.size, 2))


def _merged(mistakes: Mistakes) -> Mistakes:
    """One mistake for all the outputs that are misread alike."""
    groups: dict[object, Mistakes] = {}
    for each in mistakes:
        key = dataclasses.replace(each, tensors=(), sources=())
        groups[key] = (*groups.get(key, ()), each)
    return tuple(
        dataclasses.replace(
            group[0],
            tensors=tuple(name for each in group for name in each.tensors),
            sources=tuple(name for each in group for name in each.sources),
        )
        for group in groups.values()
    )


def _out_of_range(actual: ActualOutputs) -> str:
    """An overflow can zero whole rows, so it is ruled out first, even if FP16 was not asked for."""
    trial, theirs = actual.trial, actual.observation
    precision = trial.experiment.config.precision or "fp16"
    with contextlib.suppress(InconclusiveError):
        held = in_precision(trial, precision).expected.in_own_types(frozenset())
        narrow = trial.judge(Outcome(Status.RAN, held), theirs.symptom.wrong)
        if narrow.symptom and narrow.match(theirs.symptom) is Match.SAME:
            return precision
    return ""


def _right_rows(actual: ActualOutputs) -> int:
    """In every wrong output alike."""
    patterns = {
        tuple(row.any() for row in wrong.mask)
        if wrong.expected.shape == wrong.actual.shape and wrong.expected.ndim > 1
        else ()
        for wrong in actual.observation.symptom.wrong.values()
    }
    rows = patterns.pop() if len(patterns) == 1 else ()
    return rows.count(False) if list(rows) == sorted(rows) and any(rows) else 0
