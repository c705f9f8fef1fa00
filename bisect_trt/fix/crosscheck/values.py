"""Values on which two formulas for one operator tend to part."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bisect_trt.graph.types import numpy_type
from bisect_trt.numerics.rounding import largest_finite

_LONGEST_SETTING = 8  # A short vector holds sizes, scales or bounds, which others must fit.
_OFFSET = 1000  # A difference of squares loses 20 of FP32's 24 bits to it.
HUGE = 1e10  # FP32 has no fractions there, and INT32 has ended. Its cube is still finite.
_SHARE = 0.2  # Of the elements that get a special value, so that most results stay finite.


def switched(value: np.ndarray) -> np.ndarray | None:
    return np.asarray(~value) if value.dtype == bool and value.size == 1 else None


def mixed_mask(value: np.ndarray) -> np.ndarray:
    """A sample may pick every row or none, which would hide that the rows affect each other."""
    picked = np.random.default_rng(0).permutation(value.size) % 2
    return picked.reshape(value.shape).astype(value.dtype)


def awkward(value: np.ndarray, element: int) -> Iterator[tuple[str, np.ndarray]]:
    """Awkward values of this shape, each with its name. `element` is the type in the model."""
    if not value.size or (value.ndim < 2 and value.size <= _LONGEST_SETTING):
        return
    if value.dtype.kind in "biuf":
        yield "zeros", np.zeros_like(value)
    if value.dtype.kind == "f":
        largest = largest_finite(numpy_type(element) if element else value.dtype)
        for words, made in _floats(value.shape, min(HUGE, largest)):
            yield words, made.astype(value.dtype)
    elif value.dtype.kind in "iu" and value.dtype.itemsize <= 2:  # Wider ones may be indices.
        limits = np.iinfo(value.dtype)
        ends = np.array([limits.min, limits.max], value.dtype)
        yield "the ends of its range", np.random.default_rng(0).choice(ends, value.shape)


def _floats(shape: tuple[int, ...], far: float) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    plain = rng.standard_normal(shape, np.float32)
    chosen = rng.random(shape, np.float32) < _SHARE
    chosen.flat[-1] = True
    yield "values of either sign", plain
    yield "ties", np.round(plain)
    yield "a large offset", plain + _OFFSET
    yield "huge values", np.where(chosen, far * np.tanh(plain), plain)
    yield "some inf", np.where(chosen, np.inf, plain)
    yield "some -inf", np.where(chosen, -np.inf, plain)
    yield "only -inf", np.full(shape, -np.inf)
