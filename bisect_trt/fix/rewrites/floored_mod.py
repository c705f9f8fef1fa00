"""TensorRT has only C's remainder of floats. Python's differs by the divisor where signs differ."""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import BYTES, operand

OP_TYPES = ("Mod",)
TITLE = "by way of fmod"


def rewrite(site: Site) -> str:
    a, b = operand(site, 0), operand(site, 1)
    require(not site.attribute("fmod", 0) and a.element not in BYTES)
    with site.in_float32():
        x, y = a.widened(), b.widened()
        # TensorRT subtracts a multiple of the divisor, which makes NaN of an infinite one.
        rest = x.where(x.op("Abs") < y.op("Abs"), x.op("Mod", y, fmod=1))
        rest = (rest + y).where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest)
    return rest.cast(a.element).name
