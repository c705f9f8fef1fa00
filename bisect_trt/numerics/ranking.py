"""Rows that TopK or NonMaxSuppression picked. Where scores nearly tie, they are a set."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.rounding import is_float
from bisect_trt.thresholds import BLIND_ERROR, STRANGER_DISTANCE

_MOST_PAIRS = 1 << 26
_SAMPLED_ROWS = 32
_AT_ONCE = 1 << 18  # Differences between rows. For a batch with more, a call of its own is cheap.


@dataclass(frozen=True, eq=False)
class Ranking:
    """How rounding reorders the rows of a tensor along one axis, in each batch before that axis."""

    axis: int
    movable: np.ndarray  # For each batch and row, whether some run had another row there.
    window: int  # How many places a row may move.
    replaced: int  # How many rows of a batch may drop out, or come in.
    resizes: bool  # Some run had another number of rows.

    def in_order(self, reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """`actual` in the reference's order, with the reference's rows for those that dropped out.

        It stays as it is where that would take more than rounding does.
        """
        if not _alike(reference, actual, self.axis):
            return actual
        expected, got = _rows(reference, self.axis), _rows(actual, self.axis)
        surplus = got.shape[1] - expected.shape[1]
        allowed = min(self.replaced, math.ceil(BLIND_ERROR * expected.shape[1]))
        most_surplus = allowed if self.resizes else 0
        if abs(surplus) > most_surplus or not _in_range(reference, actual):
            return actual
        with np.errstate(all="ignore"):
            ordered = expected.astype(actual.dtype)
        settled = np.zeros(len(expected), bool)
        if not surplus:
            settled = ~self.movable.any(1) | _in_place(expected, got)
            ordered[settled] = got[settled]
        for batch in np.flatnonzero(~settled):
            free = self.movable[batch]
            if surplus:  # A row that comes or goes shifts all those after it, and none before.
                free = np.logical_or.accumulate(free)
            partners, strange = _pair(expected[batch], got[batch], free, self.window + abs(surplus))
            if np.count_nonzero(partners < 0) > allowed:
                return actual
            dropped = np.argsort(-strange, kind="stable")[:allowed]
            partners[dropped[strange[dropped] > 0]] = -1
            ordered[batch, partners >= 0] = got[batch, partners[partners >= 0]]
        return ordered.reshape(reference.shape)


def learn_ranking(
    reference: np.ndarray, runs: Sequence[np.ndarray], counts: Collection[int]
) -> Ranking | None:
    """Finds in perturbed runs which axis is ranked. `counts` are the rows that rankings pick."""
    shapes = [run.shape for run in runs if run.ndim == reference.ndim]
    for axis, size in enumerate(reference.shape):
        varies = any(shape[axis] != size for shape in shapes)
        small = size * math.prod(reference.shape[: axis + 1]) <= _MOST_PAIRS
        if size > 1 and reference.size and small and (varies or size in counts):
            alike = [run for run in runs if _alike(reference, run, axis)]
            if ranking := _along(axis, reference, alike):
                return ranking
    return None


def row_errors(reference: np.ndarray, actual: np.ndarray, axis: int) -> np.ndarray:
    """How far rows along this axis lie from the reference's nearest, in rising order.

    A tie moves or replaces some rows, and leaves the others as near as rounding does. Rows of
    padding are left out, since they are right whatever the others hold.
    """
    expected, got = _bounded(_rows(reference, axis)), _bounded(_rows(actual, axis))
    batches, rows = np.nonzero(~_is_padding(got))
    step = len(rows) // _SAMPLED_ROWS + 1
    errors = []
    for batch, row in zip(batches[::step], rows[::step], strict=True):
        nearest = np.linalg.norm(expected[batch] - got[batch, row], axis=1).min()
        errors.append(nearest / np.linalg.norm(got[batch, row]))
    return np.sort(errors)


def _along(axis: int, reference: np.ndarray, runs: Sequence[np.ndarray]) -> Ranking | None:
    expected = _rows(reference, axis)
    movable, places = np.zeros(expected.shape[:2], bool), np.arange(expected.shape[1])
    window = replaced = 0
    for got in (_rows(run, axis) for run in runs):
        surplus = got.shape[1] - len(places)
        settled = np.zeros(len(expected), bool)
        if not surplus:
            settled = (expected == got).all((1, 2)) | _in_place(expected, got)
        for batch in np.flatnonzero(~settled):
            partners, strange = _pair(expected[batch], got[batch], places >= 0, math.inf)
            movable[batch] |= (partners != places) | (strange > 0)
            farthest = int(np.abs(partners - places)[strange == 0].max(initial=0))
            window = max(window, abs(surplus), farthest)
            replaced = max(replaced, int(np.count_nonzero(strange)) + max(surplus, 0))
    # With no row that has only moved, nothing shows that this axis is ranked.
    if not window:
        return None
    if (
        is_float(reference.dtype)
        and expected.shape[2] == 1
        and (expected == expected.round()).all()
    ):
        movable[:] = movable.any(1, keepdims=True)  # Equal labels can be paired in many ways.
    resizes = any(run.shape != reference.shape for run in runs)
    return Ranking(axis, movable, 2 * int(window) + 1, int(replaced), resizes)


def _in_range(reference: np.ndarray, actual: np.ndarray) -> bool:
    """A runner-up that comes in is a row like the others, and neither NaN nor enormous."""
    if not is_float(reference.dtype) or not np.isfinite(reference).all():
        return True
    largest = np.abs(actual.astype(np.float64)).max(initial=0)
    return bool(largest <= STRANGER_DISTANCE * np.abs(reference).max())


def _in_place(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    """The batches in which `_pair` would surely move no row, and find no stranger."""
    batches, rows, width = expected.shape
    found, step = np.zeros(batches, bool), _AT_ONCE // (rows * rows * width)
    if not step:
        return found
    for start in range(0, batches, step):
        one, other = (_bounded(each[start : start + step]) for each in (expected, got))
        apart = np.linalg.norm(one - other, axis=2)
        usual = np.median(apart, 1, keepdims=True) if is_float(expected.dtype) else 0.0
        # The margin is far above the rounding of the costs that `_pair` works out.
        centred = np.concatenate([one, other], 1) - one.mean(1, keepdims=True)
        own = apart**2 + 1e-10 * (centred**2).sum(2).max(1, keepdims=True)
        costs = ((one[:, :, None] - other[:, None]) ** 2).sum(3) + np.diag([np.inf] * rows)
        nearest = own < np.minimum(costs.min(1), costs.min(2))
        found[start : start + step] = (nearest & (apart <= STRANGER_DISTANCE * usual)).all(1)
    return found


def _is_padding(rows: np.ndarray) -> np.ndarray:
    """Whether each row is one value all along, or a lone zero."""
    fill = rows[..., :1] if rows.shape[-1] > 1 else 0
    return np.asarray((rows == fill).all(-1))


def _bounded(rows: np.ndarray) -> np.ndarray:
    return np.nan_to_num(rows.astype(np.float64)).clip(-1e9, 1e9)


def _pair(
    expected: np.ndarray, got: np.ndarray, free: np.ndarray, window: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each expected row's partner or -1, closest pairs first, and its distance if a stranger's."""
    one, other = _bounded(expected), _bounded(got)
    partners = np.where(free, -1, np.arange(len(one)))
    left, right = np.flatnonzero(free), np.setdiff1d(np.arange(len(other)), partners)
    centre = one.mean(0)
    ours, theirs = one[left] - centre, other[right] - centre
    costs = (ours**2).sum(1)[:, None] + (theirs**2).sum(1) - 2 * ours @ theirs.T
    moves = np.abs(left[:, None] - right)
    costs += moves * (1e-12 * np.abs(costs).max(initial=0) + 1e-30)  # Equal rows stay in place.
    costs[moves > window] = np.inf
    while costs.size and np.isfinite(costs).any():
        nearest, rows = costs.argmin(1), np.arange(len(left))
        mutual = (costs.argmin(0)[nearest] == rows) & np.isfinite(costs[rows, nearest])
        partners[left[mutual]] = right[nearest[mutual]]
        open_columns = np.setdiff1d(np.arange(len(right)), nearest[mutual])
        left, right, costs = left[~mutual], right[open_columns], costs[~mutual][:, open_columns]

    apart, paired = np.full(len(one), np.inf), partners >= 0
    apart[paired] = np.linalg.norm(one[paired] - other[partners[paired]], axis=1)
    real = paired & ~_is_padding(one)
    usual = np.median(apart[real]) if is_float(expected.dtype) and real.any() else 0.0
    return partners, np.where(free & (apart > STRANGER_DISTANCE * usual), apart, 0.0)


def _rows(tensor: np.ndarray, axis: int) -> np.ndarray:
    shape = tensor.shape
    return tensor.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def _alike(one: np.ndarray, other: np.ndarray, axis: int) -> bool:
    """The same shape, but for the number of rows."""
    if one.ndim != other.ndim or one.dtype.kind in "OUc":
        return False
    return np.array_equal(np.delete(one.shape, axis), np.delete(other.shape, axis))
