"""Integers of any width, held in the two types that TensorRT computes with."""

from __future__ import annotations

import numpy as np

from bisect_trt.graph.site import require
from bisect_trt.graph.tensor import INT32, INT64, Tensor
from bisect_trt.graph.types import numpy_type


def limits(x: Tensor) -> np.iinfo:
    dtype = numpy_type(x.element)
    require(dtype.kind == "i" or (dtype.kind == "u" and dtype.itemsize < 8))
    return np.iinfo(dtype)


def held(x: Tensor) -> Tensor:
    return x.cast(INT32 if limits(x).max < 2**31 else INT64)


def without_sign(x: Tensor) -> Tensor:
    """Flips every bit of a negative number, so that a division shifts it as it should."""
    return (-1 - x).where(x < 0, x)


def wrapped(x: Tensor, kind: np.iinfo) -> Tensor:
    """Drops the bits that `kind` has no room for, since an engine's Cast may saturate."""
    if kind.bits == limits(x).bits:
        return x
    span = 1 << kind.bits
    return ((x - kind.min) % span + span) % span + kind.min
