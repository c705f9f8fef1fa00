"""A shift is a product with, or a division by, a power of two."""

from __future__ import annotations

from bisect_trt.fix.rewrites._integers import held, limits, without_sign, wrapped
from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import operand

OP_TYPES = ("BitShift",)
TITLE = "with integer arithmetic"


def rewrite(site: Site) -> str:
    first = operand(site, 0)
    kind, x, by = limits(first), held(first), held(operand(site, 1))
    leftwards = site.attribute("direction") == "LEFT"
    powers = [1 << bit for bit in range(kind.max.bit_length())]
    if leftwards and kind.min:
        powers.append(kind.min)  # The sign bit.
    within = (by > -1) & (by < len(powers))
    power = x.alike(powers).gather(by.where(within, 0))
    if leftwards:
        y = wrapped(x * power.where(within, 0), kind)
    else:
        y = (without_sign(x) // power).where(within, 0)
        y = (-1 - y).where(x < 0, y)
    return y.cast(first.element).name
