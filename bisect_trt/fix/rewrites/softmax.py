"""Before opset 13 these operators work on every axis from `axis` on, and from then on that one."""

from __future__ import annotations

from bisect_trt.graph.site import Site

OP_TYPES = ("Softmax", "LogSoftmax")
TITLE = "with primitive operators"


def rewrite(site: Site) -> str:
    x = site.inputs[0]
    if site.opset >= 13:
        axes = [site.attribute("axis", -1)]
    else:
        axes = list(range(site.attribute("axis", 1) % site.rank(x), site.rank(x)))
    with site.in_float32():
        wide = site.widened(x)
        shifted = site.op("Sub", wide, site.along("ReduceMax", wide, axes))
        powers = site.op("Exp", shifted)
        total = site.along("ReduceSum", powers, axes)
        if site.node.op_type == "Softmax":
            y = site.op("Div", powers, total)
        else:
            y = site.op("Sub", shifted, site.op("Log", total))
    return site.narrowed(y, like=x)
