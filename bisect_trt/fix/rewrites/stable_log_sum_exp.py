"""log(sum(exp(x))) is m + log(sum(exp(x - m))) for any m. With the maximum, nothing overflows."""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.types import numpy_type
from bisect_trt.numerics.rounding import is_float, largest_finite

OP_TYPES = ("ReduceLogSumExp",)
TITLE = "with the maximum taken out first"


def rewrite(site: Site) -> str:
    x, *axes = site.inputs
    element = site.element_type(x)
    require(is_float(numpy_type(element)))
    settings = {a.name: site.attribute(a.name) for a in site.node.attribute}
    limit = largest_finite(numpy_type(element))

    # An infinite maximum would make NaN of a row that is all mask.
    peak = site.op("ReduceMax", x, *axes, **{**settings, "keepdims": 1})
    peak = site.op("Max", peak, site.number(-limit, element))
    peak = site.op("Min", peak, site.number(limit, element))
    rest = site.op("ReduceLogSumExp", site.op("Sub", x, peak), *axes, **settings)
    if not settings.get("keepdims", 1):
        peak = site.op("ReduceMax", peak, *axes, **settings)
    return site.op("Add", rest, peak)
