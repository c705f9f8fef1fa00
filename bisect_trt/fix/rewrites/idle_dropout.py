"""A Dropout that does not train, or whose ratio is zero, keeps every element."""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import BOOL, INT64, constant, operand, optional

OP_TYPES = ("Dropout",)
TITLE = "as an Identity"


def rewrite(site: Site) -> list[str]:
    require(site.opset >= 12)  # Before that, ONNX Runtime's mask is not all true.
    x, ratio, training = operand(site, 0), optional(site, 1), optional(site, 2)
    require(training is None or training.value == 0 or (ratio and ratio.value == 0))
    return [
        x.name,
        constant(site, value=True, element=BOOL).op("Expand", x.op("Shape", element=INT64)).name,
    ]
