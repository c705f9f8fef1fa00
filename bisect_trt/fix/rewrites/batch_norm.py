"""Standardises by the stored statistics, or in training mode by those of the batch."""

from __future__ import annotations

from bisect_trt.fix.rewrites import _normalise
from bisect_trt.graph.site import Site, require

OP_TYPES = ("BatchNormalization",)
TITLE = "with primitive operators"


def rewrite(site: Site) -> list[str]:
    require(site.attribute("spatial", 1))
    x, rank, running = site.inputs[0], site.rank(site.inputs[0]), []
    with site.in_float32():
        if site.attribute("training_mode", 0):
            centred, mean, variance = _normalise.moments(
                site, site.widened(x), [0, *range(2, rank)]
            )
            running = [_moved(site, site.inputs[3], mean), _moved(site, site.inputs[4], variance)]
        else:
            mean, variance = (_normalise.on_axis_one(site, name, rank) for name in site.inputs[3:])
            centred = site.op("Sub", site.widened(x), mean)
        y = _normalise.by_deviation(site, centred, variance)
        y = _normalise.scaled_and_shifted(site, y, rank)
    return [site.narrowed(y, like=x), *running]


def _moved(site: Site, stored: str, found: str) -> str:
    momentum = site.attribute("momentum", 0.9)
    old = site.op("Mul", site.widened(stored), site.number(momentum))
    new = site.op("Mul", site.op("Reshape", found, site.integers([-1])), site.number(1 - momentum))
    return site.narrowed(site.op("Add", old, new), like=stored)
