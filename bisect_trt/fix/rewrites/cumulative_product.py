"""Multiplies by itself shifted by 1, 2, 4 and so on, until each place has all those before it."""

from __future__ import annotations

from bisect_trt.fix.rewrites._windows import inside, taken
from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import INT32, INT64, Tensor, count_to, operand

OP_TYPES = ("CumProd",)
TITLE = "as products of shifted copies"


def rewrite(site: Site) -> str:
    x = operand(site, 0)
    axis = int(operand(site, 1)) % x.rank
    size, back = x.size(axis), -1 if site.attribute("reverse", 0) else 1
    shifts = [1 << i for i in range((int(size) - 1).bit_length())]
    places = count_to(site, size)

    def shifted(y: Tensor, by: int) -> Tensor:
        source = places - by * back
        return taken(y, axis, x.rank - 1 - axis, source, inside(source, size), 1)

    with site.in_float32():
        y = x if x.element in (INT32, INT64) else x.widened()
        if site.attribute("exclusive", 0):
            y = shifted(y, 1)
        for shift in shifts:
            y = y * shifted(y, shift)
    return y.cast(x.element).name
