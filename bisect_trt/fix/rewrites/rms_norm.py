"""Divides by the root mean square over the trailing axes."""

from __future__ import annotations

from bisect_trt.fix.rewrites import _normalise
from bisect_trt.graph.site import Site

# SimplifiedLayerNormalization is ONNX Runtime's, though it stands in ONNX's own domain.
OP_TYPES = ("RMSNormalization", "SimplifiedLayerNormalization")
TITLE = "with primitive operators"


def rewrite(site: Site) -> str:
    x, scale = site.inputs
    with site.in_float32():
        y = _normalise.by_root_mean_square(site, site.widened(x), _normalise.trailing_axes(site))
        y = site.op("Mul", y, site.widened(scale))
    return site.narrowed(y, like=scale)
