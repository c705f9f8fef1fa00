"""The rows, columns and channels of a tensor, each of which may hold a quantity of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.distance import Scale
from bisect_trt.numerics.pieces import blocks
from bisect_trt.thresholds import SMALL_PART_MARGIN

_FEWEST_ELEMENTS = 4  # In a part, unless the axis is as short as a record of fields.
_LONGEST_RECORD = 128
_LARGEST_SQUARE = 1e30  # So that the sum of a block is finite in FP32.
_Block = tuple[slice, ...]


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
        self._reference, self._scale, self._among = reference, scale, among
        self._axes = [
            axis
            for axis, size in enumerate(reference.shape)
            if size > 1 and (size <= _LONGEST_RECORD or reference.size >= _FEWEST_ELEMENTS * size)
        ]
        self._counts = np.maximum(self._sums(lambda at: self._counted(at).astype(np.float32)), 1)
        self.sizes = self._rms(reference.__getitem__)

    def errors(self, actual: np.ndarray) -> np.ndarray:
        """The RMS of each part, in units of the tensor's typical value, as `sizes` is."""
        right = self._reference
        return self._rms(lambda at: actual[at].astype(right.dtype, copy=False) - right[at])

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

    def _counted(self, at: _Block) -> np.ndarray:
        sizes, fill_from = np.abs(self._reference[at]), self._scale.fill_from
        ordinary = sizes < np.float64(fill_from) if fill_from < np.inf else np.isfinite(sizes)
        counted = ordinary & (sizes > 0)
        return counted if self._among is None else counted & self._among[at]

    @np.errstate(all="ignore")
    def _rms(self, values: Callable[[_Block], np.ndarray]) -> np.ndarray:
        def squares(at: _Block) -> np.ndarray:
            scaled = np.asarray(values(at) / np.float64(self._scale.typical), np.float32)
            found, counted = np.square(scaled, out=scaled), self._counted(at)
            if not found.max() <= _LARGEST_SQUARE:
                found = np.where(found > 0, np.minimum(found, _LARGEST_SQUARE), 0)
            return found if counted.all() else found * counted

        return np.sqrt(self._sums(squares) / self._counts)

    def _sums(self, values: Callable[[_Block], np.ndarray]) -> np.ndarray:
        shape = self._reference.shape
        sums = {axis: np.zeros(shape[axis]) for axis in self._axes}
        for at in blocks(shape) if sums else ():
            rest = values(at)
            for axis in range(len(shape)):  # Each is summed away in turn, so later ones cost less.
                rows = rest.reshape(len(rest), -1)
                if axis in sums:
                    sums[axis][at[axis]] += rows.sum(1)
                rest = rest.sum(0) if len(rest) > 1 else rest[0]
        return np.concatenate([*sums.values(), []])
