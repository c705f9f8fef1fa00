"""Bilinear sampling of an image, as four gathers of the corner pixels and their weighted sum."""

from __future__ import annotations

import itertools

from onnx import TensorProto

from bisect_trt.graph.site import Site, require

OP_TYPES = ("GridSample",)
TITLE = "as gathers of the four nearest pixels"
DOMAINS = ("", "com.microsoft")


def rewrite(site: Site) -> str:
    x, grid = site.inputs
    require(site.rank(x) == 4 and site.attribute("mode", "linear") in ("linear", "bilinear"))
    require(site.attribute("padding_mode", "zeros") in ("zeros", "border"))
    op = site.op
    with site.in_float32():
        pixels = op("Reshape", site.widened(x), site.integers([0, 0, -1]))
        points = op("Reshape", site.widened(grid), site.integers([0, 1, -1, 2]))
        height, width = (op("Gather", op("Shape", x), site.integers(axis)) for axis in (2, 3))
        columns, rows = (
            _neighbours(site, op("Gather", points, site.integers(axis), axis=3), size)
            for axis, size in enumerate((width, height))
        )
        planes = op("Concat", op("Shape", x, end=2), site.integers([1]), axis=0)
        corners = []
        for (row, down), (column, across) in itertools.product(rows, columns):
            places = op("Expand", op("Add", op("Mul", row, width), column), planes)
            values = op("GatherElements", pixels, places, axis=2)
            weight, zero = op("Mul", down, across), site.number(0)
            # A pixel with no weight must not count, even if it is infinite.
            corners.append(op("Where", op("Equal", weight, zero), zero, op("Mul", values, weight)))
        shape = op("Concat", op("Shape", x, end=2), op("Shape", grid, start=1, end=3), axis=0)
        y = op("Reshape", op("Sum", *corners), shape)
    return site.narrowed(y, like=x)


def _neighbours(site: Site, coordinate: str, size: str) -> list[tuple[str, str]]:
    """On one axis, the pixel on either side of each point, and its weight."""
    op, zero, half, one = site.op, site.number(0), site.number(0.5), site.number(1)
    extent = op("Cast", size, to=TensorProto.FLOAT)
    last = op("Sub", extent, one)
    fraction = op("Mul", op("Add", coordinate, one), half)
    if site.attribute("align_corners", 0):
        place = op("Mul", fraction, last)
    else:
        place = op("Sub", op("Mul", fraction, extent), half)
    # Far outside the image, FP32 could not tell a pixel from the next.
    if site.attribute("padding_mode", "zeros") == "border":
        low, high = zero, last
    else:
        low, high = site.number(-1), extent
    place = op("Where", op("Greater", place, low), op("Min", place, high), low)  # NaN goes low.

    neighbours, below = [], op("Floor", place)
    for pixel in (below, op("Add", below, one)):
        inside = op("Min", op("Max", pixel, zero), last)
        weight = op("Sub", one, op("Abs", op("Sub", place, pixel)))
        if site.attribute("padding_mode", "zeros") == "zeros":
            weight = op("Where", op("Equal", pixel, inside), weight, zero)
        neighbours.append((op("Cast", inside, to=TensorProto.INT64), weight))
    return neighbours
