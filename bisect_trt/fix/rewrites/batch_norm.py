"""Standardises by the stored statistics, as at inference."""

from __future__ import annotations

from bisect_trt.fix.rewrites import _normalise
from bisect_trt.fix.site import Site, require

OP_TYPES = ("BatchNormalization",)
TITLE = "with primitive operators"


def rewrite(site: Site) -> str:
    require(not site.attribute("training_mode", 0) and site.attribute("spatial", 1))
    x, rank = site.inputs[0], site.rank(site.inputs[0])
    with site.in_float32():
        mean, variance = (_normalise.on_axis_one(site, name, rank) for name in site.inputs[3:])
        y = _normalise.by_deviation(site, site.op("Sub", site.widened(x), mean), variance)
        y = _normalise.scaled_and_shifted(site, y, rank)
    return site.narrowed(y, like=x)
