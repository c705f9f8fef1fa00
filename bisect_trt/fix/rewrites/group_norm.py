"""Before opset 21 the scale and bias are given for each group, and from then for each channel."""

from __future__ import annotations

from bisect_trt.fix.rewrites import _normalise
from bisect_trt.graph.site import Site

OP_TYPES = ("GroupNormalization",)
TITLE = "with primitive operators"


def rewrite(site: Site) -> str:
    x = site.inputs[0]
    with site.in_float32():
        groups = site.integers([0, site.attribute("num_groups"), -1])
        y = _normalise.standardised(site, site.op("Reshape", site.widened(x), groups), [2])
        if site.opset < 21:
            y = _normalise.scaled_and_shifted(site, y, 3)
        y = site.op("Reshape", y, site.op("Shape", x))
        if site.opset >= 21:
            y = _normalise.scaled_and_shifted(site, y, site.rank(x))
    return site.narrowed(y, like=x)
