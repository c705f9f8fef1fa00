"""Products of 8-bit integers, in FP32 and in stretches so short that every sum is exact."""

from __future__ import annotations

import functools
import math

import numpy as np

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import BYTES, FLOAT, INT32, Tensor, operand, optional
from bisect_trt.graph.types import numpy_type

OP_TYPES = ("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
TITLE = "as exact products of floats"
_MOST_TERMS = 2**24 // 255**2  # FP32 holds integers up to 2**24, and TF32 holds each factor.


def rewrite(site: Site) -> str:
    scaled, convolves = site.node.op_type.startswith("QLinear"), "Conv" in site.node.op_type
    a, b = operand(site, 0), operand(site, 3 if scaled else 1)
    require(a.element in BYTES and b.element in BYTES and min(a.rank, b.rank) > 1)

    def parameter(position: int, later: int) -> Tensor:
        """One value, or one for each row, column or channel: an axis that `later` ones follow."""
        given = optional(site, position)
        if given is None:
            return a.widened().alike(0)
        return given.widened().on_axis(later if given.rank == 1 else 0)

    with site.in_float32():
        left = a.widened() - parameter(2, 1)
        right = b.widened() - parameter(5 if scaled else 3, b.rank - 1 if convolves else 0)
        parts = _convolved(site, left, right, b) if convolves else _multiplied(left, right, b)
        total = functools.reduce(Tensor.__add__, (part.op("Round").cast(INT32) for part in parts))
        if not scaled:
            return total.name
        later = b.rank - 2 if convolves else 0
        if bias := optional(site, 8):
            total = total + bias.on_axis(later)
        y = total.cast(FLOAT) * (parameter(1, 1) * parameter(4, later) / parameter(6, 1))
        element = operand(site, 7).element
        require(element in BYTES)
        kind = np.iinfo(numpy_type(element))
        y = (y.op("Round") + parameter(7, 1)).op("Clip", kind.min, kind.max)
    return y.cast(element).name


def _multiplied(left: Tensor, right: Tensor, weights: Tensor) -> list[Tensor]:
    return [
        left.slice(-1, start, start + _MOST_TERMS) @ right.slice(-2, start, start + _MOST_TERMS)
        for start in range(0, max(int(weights.size(-2)), 1), _MOST_TERMS)
    ]


def _convolved(site: Site, left: Tensor, right: Tensor, weights: Tensor) -> list[Tensor]:
    channels, *kernel = map(int, weights.sizes[1:])
    require(channels and 0 < math.prod(kernel) <= _MOST_TERMS)
    step = _MOST_TERMS // math.prod(kernel)
    settings = {a.name: site.attribute(a.name) for a in site.node.attribute}
    if channels <= step:
        return [left.op("Conv", right, **settings)]
    firsts = np.arange(settings.get("group", 1))[:, None] * channels
    return [
        left.gather((firsts + np.arange(channels)[start : start + step]).reshape(-1), 1).op(
            "Conv", right.slice(1, start, start + step), **settings
        )
        for start in range(0, channels, step)
    ]
