"""The rows, columns and channels of a tensor, each of which may hold a quantity of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.chunks import blocks
from bisect_trt.numerics.distance import Scale
from bisect_trt.thresholds import SMALL_PART_MARGIN

_FEWEST_ELEMENTS = 4  # In a part, unless the axis is as short as a record of fields.
_LONGEST_RECORD = 128
_LARGEST_SQUARE = 1e30  # So that the sum of a block is finite in FP32.
_Block = tuple[slice, ...]


@dataclass(frozen=True)
class AxisPart:
    """Some places along one axis."""

    axis: int
    places: tuple[int, ...]

    def of(self, tensor: np.ndarray) -> np.ndarray:
        return tensor.take(self.places, self.axis)


class TensorParts:
    """Measures all parts of one tensor. A result has a number for each, axis after axis.

    A zero adds nothing to a part's size: it is mostly a clamp, which says nothing of how close the
    value came. An error there counts all the same, if the part has any other value to go by.
    """

    def __init__(self, reference: np.ndarray, scale: Scale, among: np.ndarray | None) -> None:
        self._reference, self._scale, self._among = reference, scale, among
        self._axes = [
            axis
            for axis, size in enumerate(reference.shape)
            if size > 1 and (size <= _LONGEST_RECORD or reference.size >= _FEWEST_ELEMENTS * size)
        ]
        self._blocks = list(blocks(reference.shape)) if self._axes else []
        self._whole: set[int] = set()  # The blocks in which every element is compared.
        self._counts = np.maximum(self._count(), 1)
        self.sizes = self._rms(reference.__getitem__)

    def errors(self, actual: np.ndarray) -> np.ndarray:
        """The RMS of each part, in units of the tensor's typical value, as `sizes` is."""
        right = self._reference
        errors = self._rms(lambda at: actual[at].astype(right.dtype, copy=False) - right[at])
        return np.where(self.sizes > 0, errors, 0.0)

    def noise(self, measured: np.ndarray) -> np.ndarray:
        """A few runs can underrate one part, so it counts as quieter than most only by a margin."""
        usual = [np.full(len(each), np.median(each)) for each in self.by_axis(measured)]
        lifted = np.minimum(np.concatenate([*usual, []]), SMALL_PART_MARGIN * measured)
        return np.maximum(measured, lifted)

    def chance(self) -> np.ndarray:
        """How much further each may stray, as one of very many parts that have few values left.

        A Relu can leave one value in each of thousands of channels, and nothing averages out there.
        """
        factors = []
        for counts in self.by_axis(self._counts):
            thinning = 1 / counts - len(counts) / self._reference.size  # Zero for a full part.
            is_one_of_many = len(counts) > _LONGEST_RECORD
            factors.append(np.sqrt(1 + is_one_of_many * _FEWEST_ELEMENTS * thinning))
        return np.concatenate([*factors, []])

    def by_axis(self, numbers: np.ndarray) -> list[np.ndarray]:
        ends = np.cumsum([self._reference.shape[axis] for axis in self._axes], dtype=int)
        return np.split(numbers, ends)[:-1]

    def worst(self, excess: np.ndarray) -> tuple[AxisPart, np.ndarray]:
        """The parts with an excess over 1 on the worst one's axis, and their places among all."""
        axes = zip(self._axes, self.by_axis(np.arange(len(excess))), strict=True)
        axis, numbers = max(axes, key=lambda pair: excess[pair[1]].max())
        places = np.flatnonzero(excess[numbers] > 1)
        return AxisPart(axis, tuple(places.tolist())), numbers[places]

    def _compared(self, at: _Block) -> np.ndarray:
        sizes, fill_from = np.abs(self._reference[at]), self._scale.fill_from
        ordinary = sizes < np.float64(fill_from) if fill_from < np.inf else np.isfinite(sizes)
        return ordinary if self._among is None else ordinary & self._among[at]

    def _count(self) -> np.ndarray:
        size, left_out = self._reference.size, self._zeros()
        for number, at in enumerate(self._blocks):
            compared = self._compared(at)
            if compared.all():
                self._whole.add(number)
            counted = compared & (self._reference[at] != 0)
            if not counted.all():
                _add(left_out, at, (~counted).astype(np.float32))
        return np.concatenate([*(size // len(each) - each for each in left_out.values()), []])

    @np.errstate(all="ignore")
    def _rms(self, values: Callable[[_Block], np.ndarray]) -> np.ndarray:
        sums, scale = self._zeros(), self._scale
        unit = np.float32(scale.typical) if scale.suits_float32 else np.float64(scale.typical)
        for number, at in enumerate(self._blocks):
            squares = np.square(np.asarray(values(at) / unit, np.float32))
            if not squares.max() <= _LARGEST_SQUARE:
                squares = np.where(squares > 0, np.minimum(squares, _LARGEST_SQUARE), 0)
            _add(sums, at, squares if number in self._whole else squares * self._compared(at))
        return np.sqrt(np.concatenate([*sums.values(), []]) / self._counts)

    def _zeros(self) -> dict[int, np.ndarray]:
        return {axis: np.zeros(self._reference.shape[axis]) for axis in self._axes}


def _add(sums: dict[int, np.ndarray], at: _Block, values: np.ndarray) -> None:
    """Adds one block to each axis's sums. Each axis is summed away in turn, so most cost little."""
    shape = values.shape
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        rows = values.reshape(shape[axis], -1)
        if axis in sums:
            sums[axis][at[axis]] += rows.sum(1)
        values = rows.sum(0)
    for axis in (axis for axis in sums if shape[axis] == 1):
        sums[axis][at[axis]] += values.item()
