"""Multi-scale deformable attention: a weighted sum of bilinear samples from several maps."""

from __future__ import annotations

import itertools

from bisect_trt.definitions.operands import given
from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import FLOAT, INT64, Tensor, count_to


def define(site: Site) -> str:
    """Points are images, queries, heads, levels and samples. The result ends in heads, channels."""
    value, shapes, starts, points, attention = (given(site, position) for position in range(5))
    images, pixels, heads, channels = (value.size(axis) for axis in range(4))
    with site.in_float32():
        table = value.widened().reshape(-1, channels)
        height, width = (shapes.cast(INT64).gather(axis, 1).on_axis(1) for axis in range(2))
        first = (count_to(site, images) * pixels).on_axis(4) + starts.cast(INT64).on_axis(1)
        head = count_to(site, heads).on_axis(2)
        rows = _neighbours(points.widened().gather(1, 5), height)
        columns = _neighbours(points.widened().gather(0, 5), width)
        corners = []
        for (row, down), (column, across) in itertools.product(rows, columns):
            samples = table.gather((first + row * width + column) * heads + head)
            weights = down * across * attention.widened()
            corners.append((samples * weights.on_axis(1)).reduce("Sum", 3, 4))
        return sum(corners[1:], corners[0]).cast(value.element).name


def _neighbours(fraction: Tensor, size: Tensor) -> list[tuple[Tensor, Tensor]]:
    """On one axis, the pixel on either side of each point, and its weight. Beyond the map is 0."""
    extent = size.cast(FLOAT)
    place = (fraction * extent - 0.5).op("Max", -1).op("Min", extent)
    below = place.op("Floor")
    found = []
    for pixel, weight in ((below, 1 - (place - below)), (below + 1, place - below)):
        inside = (pixel > -0.5) & (pixel < extent - 0.5)
        found.append((pixel.where(inside, 0).cast(INT64), weight.where(inside, 0)))
    return found
