"""The arithmetic of QuantizeLinear and DequantizeLinear, in NumPy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from bisect_trt.core.experiment import Shape
from bisect_trt.numerics.rounding import is_float


@dataclass(frozen=True, eq=False)
class Grid:
    """The values that a quantiser can give: (code - zero) * scale, for each code of a type."""

    dtype: np.dtype
    scale: np.ndarray
    zero: np.ndarray  # In the shape of `scale`, and like it in FP32.
    axis: int = 1
    block: int = 0

    @property
    def per(self) -> Literal["tensor", "channel", "block"]:
        if self.scale.size == 1:
            return "tensor"
        return "block" if self.block else "channel"

    @property
    def bits(self) -> int:
        return (ml_dtypes.finfo if is_float(self.dtype) else ml_dtypes.iinfo)(self.dtype).bits

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest code."""
        about = (ml_dtypes.finfo if is_float(self.dtype) else ml_dtypes.iinfo)(self.dtype)
        return float(about.min), float(about.max)

    @property
    def starts_at_zero(self) -> bool:
        return bool((self.zero == self.limits[0]).all())

    @property
    def signature(self) -> tuple[object, ...]:
        layout = () if self.per == "tensor" else (self.axis, self.block)
        return self.dtype.name, self.scale.tobytes(), self.zero.tobytes(), *layout

    def fits(self, shape: Shape) -> bool:
        """Whether it has the right number of scales for a tensor, as a valid model's do."""
        if self.per == "tensor":
            return True
        if not -len(shape) <= self.axis < len(shape):
            return False
        blocks = list(shape)
        blocks[self.axis] = math.ceil(shape[self.axis] / (self.block or 1))
        return list(self.scale.shape) == (blocks if self.block else [shape[self.axis]])

    def at(self, where: tuple[np.ndarray, ...]) -> Grid:
        """The grid of some elements of a tensor, once they are gathered into one row."""
        if self.per == "block":
            index = list(where)
            index[self.axis] = where[self.axis] // self.block
            return Grid(self.dtype, self.scale[tuple(index)], self.zero[tuple(index)], axis=0)
        owner = where[self.axis] if self.per == "channel" else np.zeros_like(where[0])
        return Grid(self.dtype, self.scale.take(owner), self.zero.take(owner), axis=0)

    def spread(self, shape: Shape) -> list[np.ndarray]:
        """The scale and the zero point, so that they broadcast over a tensor."""
        if self.per == "tensor":
            return [each.reshape(()) for each in (self.scale, self.zero)]
        if self.block:
            owner = np.arange(shape[self.axis]) // self.block
            return [each.take(owner, self.axis) for each in (self.scale, self.zero)]
        along = [1] * len(shape)
        along[self.axis] = -1
        return [each.reshape(along) for each in (self.scale, self.zero)]

    def codes(self, values: np.ndarray) -> np.ndarray:
        scale, zero = self.spread(values.shape)
        with np.errstate(all="ignore"):
            steps = values.astype(np.result_type(values.dtype, np.float32), copy=False) / scale
            exact = steps if is_float(self.dtype) else np.rint(steps) + zero
            return np.asarray(np.clip(exact, *self.limits)).astype(self.dtype)

    def restore(self, codes: np.ndarray) -> np.ndarray:
        scale, zero = self.spread(codes.shape)
        with np.errstate(all="ignore"):
            return np.asarray((codes.astype(np.float32) - zero) * scale)

    def round_trip(self, values: np.ndarray) -> np.ndarray:
        """The values as they come back from the pair."""
        return self.restore(self.codes(values))

    def step_at(self, values: np.ndarray) -> np.ndarray:
        """The distance between neighbouring codes, which in a float type grows with the value."""
        scale = np.abs(self.spread(values.shape)[0])
        if not is_float(self.dtype):
            return np.broadcast_to(scale, values.shape)
        about = ml_dtypes.finfo(self.dtype)
        return np.maximum(np.abs(values), scale * float(about.smallest_normal)) * float(about.eps)
