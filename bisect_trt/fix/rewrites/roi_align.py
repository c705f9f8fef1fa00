"""Bilinear samples in each bin of each box.

With a sampling ratio they are gathered. Without one their number depends on the box, but their
mean is a product with one matrix of weights for the rows, and one for the columns.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import FLOAT, INT64, Tensor, count_to, operand

OP_TYPES = ("RoiAlign",)
TITLE = "as bilinear samples"
_HALF_PIXEL_FROM_OPSET = 16
# Where a bin has several samples they are over half a pixel apart, so at most five reach a pixel.
_NEAR_A_PIXEL = 6


@dataclass(frozen=True)
class _Bins:
    """The bins along the image's height or width."""

    starts: Tensor  # Boxes by bins.
    length: Tensor  # Of a bin: boxes by 1.
    size: Tensor  # Of the image.

    def clamped(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Also whether they count: a sample up to one pixel outside moves to the border."""
        extent = self.size.cast(FLOAT)
        counts = ~((places < -1) | (places > extent))
        return places.where(places > 0, 0).op("Min", extent - 1), counts


def rewrite(site: Site) -> str:
    x, ratio = operand(site, 0), site.attribute("sampling_ratio", 0)
    is_max = site.attribute("mode", "avg") == "max"
    require(x.rank == 4 and (ratio > 0 or not is_max))
    with site.in_float32():
        images = operand(site, 2).cast(INT64)
        rows = _axis(site, 1, site.attribute("output_height", 1), x.size(2))
        columns = _axis(site, 0, site.attribute("output_width", 1), x.size(3))
        if ratio <= 0:
            return _by_products(x, images, rows, columns).cast(x.element).name
        table = x.widened().transpose(0, 2, 3, 1).reshape(-1, x.size(1))
        corners = []  # Each is boxes, rows, samples, columns, samples and channels.
        pairs = itertools.product(_neighbours(rows, ratio), _neighbours(columns, ratio))
        for (row, down), (column, across) in pairs:
            line = images.on_axis(4) * rows.size + row.on_axis(2)
            values = table.gather(line * columns.size + column.unsqueeze(1, 2))
            corners.append(values.weighted((down.on_axis(2) * across.unsqueeze(1, 2)).on_axis(1)))
        if is_max:
            pooled = functools.reduce(lambda a, b: a.op("Max", b), corners).reduce("Max", 2, 4)
        else:
            pooled = sum(corners[1:], corners[0]).reduce("Mean", 2, 4)
        return pooled.transpose(0, 3, 1, 2).cast(x.element).name


def _axis(site: Site, position: int, bins: int, size: Tensor) -> _Bins:
    default = "half_pixel" if site.opset >= _HALF_PIXEL_FROM_OPSET else "output_half_pixel"
    is_shifted = site.attribute("coordinate_transformation_mode", default) == "half_pixel"
    boxes = operand(site, 1).widened() * site.attribute("spatial_scale", 1.0)
    boxes = boxes - 0.5 if is_shifted else boxes
    start, end = boxes.gather([position], 1), boxes.gather([position + 2], 1)
    length = (end - start if is_shifted else (end - start).op("Max", 1)) / bins
    return _Bins(start + count_to(site, bins).cast(FLOAT) * length, length, size)


def _neighbours(axis: _Bins, ratio: int) -> list[tuple[Tensor, Tensor]]:
    """The pixel on either side of each sample, and its weight: boxes by bins by samples."""
    steps = (count_to(axis.size.site, ratio).cast(FLOAT) + 0.5) * axis.length.on_axis(1) / ratio
    places, counts = axis.clamped(axis.starts.on_axis(1) + steps)
    below = places.op("Floor")
    above = (below + 1).op("Min", axis.size.cast(FLOAT) - 1)
    pairs = ((below, 1 - (places - below)), (above, places - below))
    return [(pixel.cast(INT64), weight.where(counts, 0)) for pixel, weight in pairs]


def _by_products(x: Tensor, images: Tensor, rows: _Bins, columns: _Bins) -> Tensor:
    """The images of a batch lie below each other, and a box has weights for its own only."""
    site, (batch, channels, height, width) = x.site, x.sizes
    own = images.on_axis(3).equals(count_to(site, batch).on_axis(1))
    down = _weights(rows).unsqueeze(2).where(own, 0)
    down, across = down.reshape(0, 0, batch * height), _weights(columns).transpose(0, 2, 1)

    def pooled(values: Tensor) -> Tensor:
        lines = values.transpose(0, 2, 1, 3).reshape(batch * height, channels * width)
        by_rows = (down @ lines).reshape(0, 0, channels, width).transpose(0, 2, 1, 3)
        return by_rows @ across.unsqueeze(1)

    # In a product, one pixel that is not finite would spoil every bin, and not just its own.
    values = x.widened()
    is_finite = values.op("Abs") < math.inf
    spoilt = pooled((~is_finite).cast(FLOAT)) > 0
    spoiler = values.where(~is_finite, 0).reduce("Sum", 0, 2, 3, keep=True)
    return spoiler.where(spoilt, pooled(values.where(is_finite, 0)))


def _weights(axis: _Bins) -> Tensor:
    """Boxes by bins by pixels."""
    site, starts, length = axis.size.site, axis.starts.on_axis(2), axis.length.on_axis(2)
    pixels = count_to(site, axis.size).cast(FLOAT).on_axis(1)
    count = length.op("Ceil")
    step = (length / count).where(count > 0, 1)
    first = ((pixels - 1 - starts) / step - 0.5).op("Floor").op("Min", count - 1).op("Max", 0)
    numbers = first + count_to(site, _NEAR_A_PIXEL).cast(FLOAT)
    places, counts = axis.clamped(starts + (numbers + 0.5) * step)
    nearness = (1 - (places - pixels).op("Abs")).op("Relu") / count.op("Max", 1)
    return nearness.where(counts & (numbers < count), 0).reduce("Sum", 3)
