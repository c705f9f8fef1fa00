"""How far healthy rounding moves a tensor, summarised from perturbed runs of the reference."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bisect_trt.numerics.chunks import chunks
from bisect_trt.numerics.contenders import Contenders
from bisect_trt.numerics.distance import Distance, distance, misplaced, scale_of
from bisect_trt.numerics.parts import TensorParts
from bisect_trt.numerics.ranking import Ranking, learn_ranking, row_errors
from bisect_trt.numerics.rounding import is_float
from bisect_trt.numerics.suppression import Suppression

_SHORTEST_LINE = 4
_MOST_ELEMENTS_BY_ROW = 1 << 18  # A list of detections has far fewer, and each row is a pass.


@dataclass(frozen=True, eq=False)
class Envelope:
    """How far healthy rounding moves one tensor. The empty one allows a single rounding.

    The reference is run several times with results rounded as an engine might round them, and twice
    more with every near tie pushed one way and then the other. `bulk` is the relative L2 error of
    such a run, and `worst` the error of its worst element.
    """

    bulk: float = 0.0  # For integers, the share that a rounded run changes.
    worst: float = 0.0  # For integers, the largest change in any run.
    # The same two when every decision close to a tie or a threshold goes the other way.
    pushed_bulk: float = 0.0
    pushed_worst: float = 0.0
    # The elements that no such decision reaches, if one reaches any, and the noise of those alone.
    calm: np.ndarray | None = None
    calm_bulk: float = 0.0
    calm_worst: float = 0.0
    parts: np.ndarray | None = None  # Each part's noise: over the calm elements, if there are any.
    flips: np.ndarray | None = None  # Integers that rounding changes; floats it makes non-finite.
    unseen_flips: int = 0  # How many more flips another run may be expected to show.
    unstable: bool = False  # Rounding changes its shape, or makes it impossible to compute.
    ranking: Ranking | None = None  # The floats above are of runs put in the reference's order.
    # Below a ranking, for each axis: the median row's distance from the reference's nearest.
    typical_rows: np.ndarray | None = None
    contenders: Contenders | None = None  # If it holds the indices that a ranking picked.
    suppression: Suppression | None = None  # If it holds the boxes that NonMaxSuppression kept.


def summarise(
    reference: np.ndarray,
    rounded: Sequence[np.ndarray | None],
    pushed: Sequence[np.ndarray | None],
    ranked: Collection[int] = (),
    *,
    cascaded: bool = False,
) -> Envelope:
    """Makes the envelope of one tensor from its rounded and pushed runs.

    `ranked` holds the numbers of rows that a TopK or NonMaxSuppression above it picks. `cascaded`
    says that one tie above it can turn others.
    """
    every = [run for run in (*rounded, *pushed) if run is not None]
    whole = [run for run in every if run.shape == reference.shape]
    unstable = len(whole) < len(rounded) + len(pushed)
    ranking = learn_ranking(reference, every, ranked) if ranked else None

    def usable(runs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        given = [run for run in runs if run is not None]
        ordered = [ranking.in_order(reference, run) if ranking else run for run in given]
        return [run for run in ordered if run.shape == reference.shape]

    trials, pushes = usable(rounded), usable(pushed)
    if is_float(reference.dtype):
        found = _floats(reference, trials, pushes, cascaded=cascaded)
        if ranked and found.pushed_worst and reference.size <= _MOST_ELEMENTS_BY_ROW:
            found = replace(found, typical_rows=_typical_rows(reference, [*trials, *pushes]))
    else:  # Equal labels can be paired in many ways, so one that any run moves is excused.
        found = _integers(reference, trials, [*pushes, *(whole if ranking else ())])
        found = replace(found, worst=math.inf) if ranked else found
    return replace(found, unstable=unstable, ranking=ranking)


def largest_gap(reference: np.ndarray, actual: np.ndarray) -> float:
    """The largest difference between integers. Values that are no numbers differ by one."""
    gap = 0.0
    for expected, got in chunks(reference, actual):
        if (expected != got).any():
            if reference.dtype.kind in "OUSc":
                return 1.0
            gap = max(gap, 1.0, np.abs(expected.astype(np.float64) - got.astype(np.float64)).max())
    return float(gap)


def _integers(
    reference: np.ndarray, trials: list[np.ndarray], pushes: list[np.ndarray]
) -> Envelope:
    counts = sum((run != reference for run in trials), np.zeros(reference.shape, np.uint8))
    certain = np.zeros(reference.shape, bool)
    for run in pushes:
        certain |= run != reference
    # Good-Turing: flips seen in just one run tell how many a new run would add.
    once, runs = int(((counts == 1) & ~certain).sum()), max(len(trials), 1)
    gaps = (largest_gap(reference, run) for run in (*trials, *pushes))
    return Envelope(
        bulk=float(counts.sum()) / runs / max(reference.size, 1),
        worst=float(max(gaps, default=0)),
        flips=np.asarray(certain | (counts > 0)),
        unseen_flips=math.ceil(10 * once / runs),
    )


def _floats(
    reference: np.ndarray, trials: list[np.ndarray], pushes: list[np.ndarray], *, cascaded: bool
) -> Envelope:
    scale = scale_of(reference)
    near, far = ([distance(reference, run, scale) for run in runs] for runs in (trials, pushes))
    flips = None
    for run, moved in zip((*trials, *pushes), (*near, *far), strict=True):
        if moved.misplaced:
            flips = np.asarray(misplaced(reference, run) | (False if flips is None else flips))

    calm, quiet = None, near
    if any(moved.worst for moved in far):
        calm = np.zeros(reference.shape, bool) if cascaded else _untouched(reference, pushes)
        runs = trials if calm.any() else ()
        quiet = [distance(reference, np.where(calm, run, reference), scale) for run in runs]
    parts = TensorParts(reference, scale, calm if calm is not None and calm.any() else None)
    squares = sum((parts.errors(run) ** 2 for run in trials), np.zeros(len(parts.sizes)))
    return Envelope(
        *_noise(near),
        max((moved.bulk for moved in far), default=0.0),
        max((moved.worst for moved in far), default=0.0),
        calm,
        *_noise(quiet),
        np.sqrt(squares / max(len(trials), 1)),
        flips,
    )


def _typical_rows(reference: np.ndarray, runs: Sequence[np.ndarray]) -> np.ndarray:
    """For each axis, the error of the median row in the worst run. Infinite if it has no rows."""
    found = []
    for axis in range(reference.ndim):
        each = (row_errors(reference, run, axis) for run in runs)
        medians = [errors[len(errors) // 2] for errors in each if len(errors)]
        found.append(max(medians, default=math.inf))
    return np.array(found)


def _noise(runs: Sequence[Distance]) -> tuple[float, float]:
    bulk = math.sqrt(sum(moved.bulk**2 for moved in runs) / max(len(runs), 1))
    return bulk, max((moved.worst for moved in runs), default=0.0)


def _untouched(reference: np.ndarray, pushes: Sequence[np.ndarray]) -> np.ndarray:
    """Whole lines that no pushed run changes. One element, or a zero, may only be clamped."""
    same = np.logical_and.reduce([(run == reference) | np.isnan(reference) for run in pushes])
    calm = np.zeros(reference.shape, bool)
    for axis, size in enumerate(reference.shape):
        if size >= _SHORTEST_LINE:
            calm |= same.all(axis, keepdims=True)
    return np.asarray(calm & (reference != 0))
