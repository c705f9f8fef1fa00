"""How far a model's outputs lie from the float model's, over many samples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.compare import Judge
from bisect_trt.numerics.distance import misplaced, scale_of
from bisect_trt.numerics.rounding import is_float
from bisect_trt.thresholds import MASK_MAGNITUDE


@dataclass(frozen=True)
class Loss:
    """Sums, so that the losses of several samples add up to that of all of them."""

    sums: Mapping[str, tuple[float, float]]  # For each output: squared error, squared signal.
    counted: frozenset[str] = frozenset()  # Labels and the like: the sums count elements instead.
    rejected: int = 0  # Samples that the judge refused.

    @property
    def errors(self) -> dict[str, float]:
        """The relative L2 distance of each output, or the share of its labels that differ."""
        return {
            name: (wrong / max(total, 1e-60)) ** (1 if name in self.counted else 0.5)
            for name, (wrong, total) in self.sums.items()
        }

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)


@dataclass(frozen=True)
class Limit:
    """What the user accepts. With both parts, both must hold."""

    max_error: float | None = None
    judge: Judge | None = None

    def __bool__(self) -> bool:
        return self.max_error is not None or self.judge is not None

    def allows(self, loss: Loss) -> bool:
        return not loss.rejected and (self.max_error is None or loss.error <= self.max_error)

    def times(self, factor: float) -> Limit:
        return Limit(self.max_error and self.max_error * factor, self.judge)


def loss_of(
    expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray], judge: Judge | None = None
) -> Loss:
    """Of one sample."""
    return Loss(
        {name: _sums(value, actual[name]) for name, value in expected.items()},
        frozenset(name for name, value in expected.items() if not is_float(value.dtype)),
        int(judge is not None and not all(judge(n, v, actual[n]) for n, v in expected.items())),
    )


def pooled(losses: Iterable[Loss]) -> Loss:
    sums: dict[str, tuple[float, float]] = {}
    counted: frozenset[str] = frozenset()
    rejected = 0
    for loss in losses:
        for name, (wrong, total) in loss.sums.items():
            before = sums.get(name, (0.0, 0.0))
            sums[name] = before[0] + wrong, before[1] + total
        counted |= loss.counted
        rejected += loss.rejected
    return Loss(sums, counted, rejected)


def at_worst(losses: Sequence[Loss]) -> Loss:
    """What other samples like these may lose: the pooled error, and two standard errors more.

    A classifier's error comes from the few samples near a decision, so it varies a great deal.
    """
    whole, sums = pooled(losses), {}
    for name, (wrong, total) in whole.sums.items():
        if math.isfinite(wrong) and total and len(losses) > 1:
            apart = [own - wrong * part / total for own, part in (e.sums[name] for e in losses)]
            wrong += 2 * math.sqrt(len(losses)) * float(np.std(apart, ddof=1))
        sums[name] = wrong, total
    return Loss(sums, whole.counted, whole.rejected)


def masks(values: np.ndarray) -> np.ndarray:
    """Where a mask has filled in a value such as -1e9, which says nothing of the scale."""
    return np.abs(values) >= max(MASK_MAGNITUDE / 2, scale_of(values).fill_from)


def _sums(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    if expected.shape != actual.shape:
        return math.inf, 1.0
    if not is_float(expected.dtype):
        return float(np.count_nonzero(expected != actual)), float(expected.size)
    expected, actual = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
    if misplaced(expected, actual).any():
        return math.inf, 1.0
    finite = np.isfinite(expected)
    expected, apart = expected[finite], actual[finite] - expected[finite]
    mask = masks(expected)
    apart[mask] *= scale_of(expected).typical / expected[mask]
    return float(np.square(apart).sum()), float(np.square(expected[~mask]).sum())
