"""Between a signed and an unsigned integer, the same bits are the same number, wrapped around."""

from __future__ import annotations

from bisect_trt.fix.rewrites._integers import limits, wrapped
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import INT32, constant, operand

OP_TYPES = ("BitCast",)
TITLE = "with integer arithmetic"


def rewrite(site: Site) -> str:
    x, target = operand(site, 0), constant(site, 0, site.attribute("to"))
    require(limits(x).bits == limits(target).bits < 32)
    return wrapped(x.cast(INT32), limits(target)).cast(target.element).name
