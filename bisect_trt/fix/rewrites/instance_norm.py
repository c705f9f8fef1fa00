"""Standardises each channel of each row over its positions."""

from __future__ import annotations

from bisect_trt.fix.rewrites import _normalise
from bisect_trt.graph.site import Site

OP_TYPES = ("InstanceNormalization",)
TITLE = "with primitive operators"


def rewrite(site: Site) -> str:
    x = site.inputs[0]
    with site.in_float32():
        y = _normalise.standardised(site, site.widened(x), range(2, site.rank(x)))
        y = _normalise.scaled_and_shifted(site, y, site.rank(x))
    return site.narrowed(y, like=x)
