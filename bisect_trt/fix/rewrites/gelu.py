"""ONNX Runtime's forms of Gelu, some of which add a bias first."""

from __future__ import annotations

import math

from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import operand, optional, plus

OP_TYPES = ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")
TITLE = "with standard operators"
DOMAINS = ("com.microsoft",)


def rewrite(site: Site) -> str:
    given = operand(site, 0)
    with site.in_float32():
        x = plus(given.widened(), optional(site, 1))
        if site.node.op_type == "QuickGelu":
            share = (x * site.attribute("alpha", 1.702)).op("Sigmoid")
        elif site.node.op_type == "FastGelu":
            share = (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).op("Tanh") + 1) * 0.5
        else:
            share = ((x / math.sqrt(2)).op("Erf") + 1) * 0.5
        y = x * share
    return y.cast(given.element).name
