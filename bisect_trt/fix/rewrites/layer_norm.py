"""Standardises over the trailing axes."""

from __future__ import annotations

from bisect_trt.fix.rewrites import _normalise
from bisect_trt.fix.site import Site

OP_TYPES = ("LayerNormalization",)
TITLE = "with primitive operators"


def rewrite(site: Site) -> str:
    x, scale = site.inputs[:2]
    with site.in_float32():
        y = _normalise.standardised(site, site.widened(x), _normalise.trailing_axes(site))
        y = site.op("Mul", y, site.widened(scale))
        if bias := site.optional_input(2):
            y = site.op("Add", y, site.widened(bias))
    return site.narrowed(y, like=x)
