"""Standardises over the trailing axes."""

from __future__ import annotations

from onnx import TensorProto

from bisect_trt.fix.rewrites import _normalise
from bisect_trt.graph.site import Site

OP_TYPES = ("LayerNormalization",)
TITLE = "with primitive operators"


def rewrite(site: Site) -> list[str]:
    x, scale = site.inputs[:2]
    with site.in_float32():
        centred, mean, variance = _normalise.moments(
            site, site.widened(x), _normalise.trailing_axes(site)
        )
        inverse = _normalise.by_deviation(site, site.number(1), variance)
        y = site.op("Mul", _normalise.by_deviation(site, centred, variance), site.widened(scale))
        if bias := site.optional_input(2):
            y = site.op("Add", y, site.widened(bias))
    statistics = [mean, inverse] if site.attribute("stash_type", 1) == TensorProto.FLOAT else []
    return [site.narrowed(y, like=x), *statistics]
