"""TensorRT pools with no dilation, no indices and no p above 2, and miscounts under `ceil_mode`.

A window is a box, so it can be reduced along one axis after another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from bisect_trt.fix.rewrites._windows import Window, inside, taken, windows
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import FLOAT, Tensor, count_to, operand, product

OP_TYPES = ("AveragePool", "LpPool", "MaxPool")
TITLE = "as gathers of its windows"


def rewrite(site: Site) -> list[str]:
    x = operand(site, 0)
    slides = windows(site, x.sizes[2:], site.attribute("kernel_shape", ()))
    with site.in_float32():
        wide = x.widened()
        if site.node.op_type == "MaxPool":
            y, places = _largest(site, wide, slides)
            return [y.cast(x.element).name, places.name]
        if site.node.op_type == "AveragePool":
            y = _sum(wide, slides) / _counts(site, slides)
        else:
            p = site.attribute("p", 2)
            require(p > 0)
            y = _sum(wide.op("Abs").op("Pow", p), slides).op("Pow", 1 / p)
    return [y.cast(x.element).name]


def _windowed(x: Tensor, slides: Sequence[Window], axis: int, fill: float) -> Tensor:
    places = slides[axis].places()
    valid = inside(places, slides[axis].size)
    return taken(x, axis + 2, len(slides) - 1 - axis, places, valid, fill)


def _sum(x: Tensor, slides: Sequence[Window]) -> Tensor:
    for axis in range(len(slides)):
        x = _windowed(x, slides, axis, 0).reduce("Sum", axis + 3)
    return x


def _counts(site: Site, slides: Sequence[Window]) -> Tensor:
    """What `ceil_mode` adds beyond the padding never counts."""
    counts = []
    for axis, slide in enumerate(slides):
        if site.attribute("count_include_pad", 0):
            counted = slide.places() < slide.size + slide.after
        else:
            counted = inside(slide.places(), slide.size)
        counts.append(counted.cast(FLOAT).reduce("Sum", 1).on_axis(len(slides) - 1 - axis))
    return math.prod(counts[1:], start=counts[0]).at_least(1)


def _largest(site: Site, x: Tensor, slides: Sequence[Window]) -> tuple[Tensor, Tensor]:
    """The maxima, and for each the flat index of the first element that has it."""
    sizes, total = x.sizes, product(site, x.sizes)
    places = count_to(site, total).reshape_like(x)
    for axis in range(len(slides)):
        values = _windowed(x, slides, axis, -math.inf)
        best = values.reduce("Max", axis + 3, keep=True)
        candidates = _windowed(places, slides, axis, -1)
        candidates = candidates.where(values.equals(best) & (candidates > -1), total)
        x, places = values.reduce("Max", axis + 3), candidates.reduce("Min", axis + 3)
    if site.attribute("storage_order", 0):
        rest, flipped = places, places.alike(0)
        for size in reversed(sizes[2:]):
            rest, flipped = rest // size, flipped * size + rest % size
        places = rest * product(site, sizes[2:]) + flipped
    return x, places
