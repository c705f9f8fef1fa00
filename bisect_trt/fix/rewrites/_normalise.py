"""The arithmetic that the normalisation operators share. Tensors are FP32, where squares fit."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import Tensor, plus


def standardised(site: Site, x: str, axes: Sequence[int]) -> str:
    centred, _, variance = moments(site, x, axes)
    return by_deviation(site, centred, variance)


def moments(site: Site, x: str, axes: Sequence[int]) -> tuple[str, str, str]:
    """The tensor less its mean, that mean, and the variance."""
    mean = site.along("ReduceMean", x, axes)
    centred = site.op("Sub", x, mean)
    return centred, mean, site.along("ReduceMean", site.op("Mul", centred, centred), axes)


def by_root_mean_square(site: Site, x: str, axes: Sequence[int]) -> str:
    return by_deviation(site, x, site.along("ReduceMean", site.op("Mul", x, x), axes))


def by_deviation(site: Site, x: str, variance: str) -> str:
    epsilon = site.number(site.attribute("epsilon", 1e-5))
    return site.op("Div", x, site.op("Sqrt", site.op("Add", variance, epsilon)))


def on_axis_one(site: Site, vector: str, rank: int) -> str:
    return site.op("Reshape", site.widened(vector), site.integers([-1] + [1] * (rank - 2)))


def scaled_and_shifted(site: Site, x: str, rank: int) -> str:
    """By the node's second and third inputs, which run along axis 1."""
    scale, bias = (on_axis_one(site, name, rank) for name in site.inputs[1:3])
    return site.op("Add", site.op("Mul", x, scale), bias)


def trailing_axes(site: Site) -> range:
    axis = site.attribute("axis", -1)
    return range(axis if axis < 0 else axis - site.rank(site.inputs[0]), 0)


def over_last_axis(
    x: Tensor, scale: Tensor, shift: Tensor | None, *, centred: bool = True
) -> Tensor:
    """As ONNX Runtime's fused norms do it, with their default epsilon."""
    if centred:
        x = x - x.reduce("Mean", -1, keep=True)
    variance = (x * x).reduce("Mean", -1, keep=True) + x.site.attribute("epsilon", 1e-12)
    return plus(x / variance.op("Sqrt") * scale.widened(), shift)
