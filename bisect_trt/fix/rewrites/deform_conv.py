"""Samples the image at each shifted place of the kernel, and multiplies by the weights."""

from __future__ import annotations

import itertools

from bisect_trt.fix.rewrites._windows import inside, windows
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import FLOAT, INT64, Tensor, operand, optional, vector

OP_TYPES = ("DeformConv",)
TITLE = "as bilinear gathers and a MatMul"


def rewrite(site: Site) -> str:
    x, weights, offsets = (operand(site, position) for position in range(3))
    bias, mask = optional(site, 3), optional(site, 4)
    require(x.rank == weights.rank == 4)
    batch, channels, height, width = x.sizes
    down, across = windows(site, [height, width], [int(size) for size in weights.sizes[2:]])
    groups, offset_groups = site.attribute("group", 1), site.attribute("offset_group", 1)
    points = down.count * across.count

    with site.in_float32():
        layout = (down.kernel, across.kernel, 2, down.count, across.count)
        shifts = offsets.widened().reshape(batch, offset_groups, *layout)
        rows = shifts.gather(0, 4) + down.places().cast(FLOAT).transpose(1, 0).unsqueeze(1, 3)
        columns = shifts.gather(1, 4) + across.places().cast(FLOAT).transpose(1, 0).unsqueeze(1)
        pixels = x.widened().reshape(batch, offset_groups, channels // offset_groups, -1)
        corners = []
        for (row, above), (column, beside) in itertools.product(
            _neighbours(rows.reshape(0, 0, -1), height),
            _neighbours(columns.reshape(0, 0, -1), width),
        ):
            places = (row * width + column).unsqueeze(2)
            places = places.op("Expand", vector(site, [1, 1, channels // offset_groups, 1]))
            values = pixels.op("GatherElements", places, axis=3)
            corners.append(values.weighted((above * beside).unsqueeze(2)))
        samples = corners[0].op("Sum", *corners[1:])
        if mask is not None:
            samples = samples * mask.widened().reshape(batch, offset_groups, 1, -1)

    samples = samples.cast(x.element).reshape(batch, groups, -1, points)
    y = weights.reshape(1, groups, weights.size(0) // groups, -1) @ samples
    y = y.reshape(batch, weights.size(0), down.count, across.count)
    return (y if bias is None else y + bias.on_axis(2)).name


def _neighbours(places: Tensor, size: Tensor) -> list[tuple[Tensor, Tensor]]:
    """On one axis, the pixel on either side of each place. One outside has no weight."""
    places = places.at_least(-2).at_most(size.cast(FLOAT) + 1)  # Fits any integer type.
    below = places.op("Floor")
    pixel, fraction = below.cast(INT64), places - below
    sides = []
    for each, weight in ((pixel, 1 - fraction), (pixel + 1, fraction)):
        valid = inside(each, size)
        sides.append((each.where(valid, 0), weight.where(valid, 0)))
    return sides
