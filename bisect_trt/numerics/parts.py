"""The rows, columns and channels of a tensor, each of which may hold a quantity of its own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.distance import Scale
from bisect_trt.thresholds import SMALL_PART_MARGIN

_FEWEST_ELEMENTS = 4  # In a part, unless the axis is as short as a record of fields.
_LONGEST_RECORD = 128


@dataclass(frozen=True)
class Part:
    """Some places along one axis."""

    axis: int
    places: tuple[int, ...]

    def of(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.take(self.places, self.axis)


class Parts:
    """Measures all parts of one tensor. A result has a number for each, axis after axis.

    A zero is left out: it is mostly a clamp, which says nothing of how close the value came.
    """

    def __init__(self, reference: np.ndarray, scale: Scale, among: np.ndarray | None) -> None:
        self._reference, self._unit = reference, np.float64(scale.typical)
        sizes = np.abs(reference)
        self._counted = (sizes < np.float64(scale.fill_from)) & (sizes > 0)
        if among is not None:
            self._counted &= among
        self._axes = [
            axis
            for axis, size in enumerate(reference.shape)
            if size > 1 and (size <= _LONGEST_RECORD or reference.size >= _FEWEST_ELEMENTS * size)
        ]
        self._counts = np.maximum(self._sums(self._counted), 1)
        self.sizes = self._rms(sizes)

    def errors(self, actual: np.ndarray) -> np.ndarray:
        """The RMS of each part, in units of the tensor's typical value, as `sizes` is."""
        with np.errstate(all="ignore"):
            return self._rms(actual.astype(self._reference.dtype, copy=False) - self._reference)

    def noise(self, measured: np.ndarray) -> np.ndarray:
        """A few runs can underrate one part, so it counts as quieter than most only by a margin."""
        usual = [np.full(len(each), np.median(each)) for each in self.by_axis(measured)]
        lifted = np.minimum(np.concatenate([*usual, []]), SMALL_PART_MARGIN * measured)
        return np.maximum(measured, lifted)

    def by_axis(self, numbers: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum([self._reference.shape[axis] for axis in self._axes], dtype=int)
        return np.split(numbers, ends)[:-1]

    def worst(self, excess: np.ndarray) -> tuple[Part, np.ndarray]:
        """Those over 1 on the axis that holds the worst, and where they stand among all parts."""
        axes = zip(self._axes, self.by_axis(np.arange(len(excess))), strict=True)
        axis, numbers = max(axes, key=lambda pair: excess[pair[1]].max())
        places = np.flatnonzero(excess[numbers] > 1)
        return Part(axis, tuple(places.tolist())), numbers[places]

    def _rms(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            squares = np.square(np.asarray(values / self._unit, np.float32).clip(-1e15, 1e15))
        return np.sqrt(
            self._sums(np.where(self._counted & (squares > 0), squares, 0)) / self._counts
        )

    def _sums(self, values: np.ndarray) -> np.ndarray:
        every = set(range(values.ndim))
        sums = [values.sum(tuple(every - {axis}), dtype=np.float32) for axis in self._axes]
        return np.concatenate([*sums, []])
