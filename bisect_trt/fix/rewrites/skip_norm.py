"""ONNX Runtime's sum of a residual and a bias, followed by a layer or RMS normalisation."""

from __future__ import annotations

from bisect_trt.fix.rewrites._normalise import over_last_axis
from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import operand, optional, plus

OP_TYPES = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
TITLE = "with standard operators"
DOMAINS = ("com.microsoft",)


def rewrite(site: Site) -> list[str]:
    site.require_only("epsilon")
    x, skip, scale = (operand(site, position) for position in range(3))
    centred = site.node.op_type == "SkipLayerNormalization"
    shift, bias = (optional(site, 3), optional(site, 4)) if centred else (None, optional(site, 3))
    with site.in_float32():
        total = plus(x.widened() + skip.widened(), bias)
        y = over_last_axis(total, scale, shift, centred=centred)
    # The two outputs in between are statistics for training.
    return [y.cast(x.element).name, "", "", total.cast(x.element).name]
