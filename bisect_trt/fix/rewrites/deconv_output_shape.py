"""`output_shape` only says how much of the whole result to crop, and on which side."""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import operand, optional

OP_TYPES = ("ConvTranspose",)
TITLE = "without output_shape, and then cropped"


def rewrite(site: Site) -> str:
    x, weight, bias = operand(site, 0), operand(site, 1), optional(site, 2)
    rank = x.rank - 2
    wanted = site.attribute("output_shape", ())[-rank:]
    require(len(wanted) == rank)
    strides, dilations = (site.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    added = site.attribute("output_padding", [0] * rank)
    # The result may also be up to a stride longer than the windows reach.
    spare = [max(stride - 1, own) for stride, own in zip(strides, added, strict=True)]
    y = x.op(
        "ConvTranspose",
        *([weight] if bias is None else [weight, bias]),
        strides=strides,
        dilations=dilations,
        group=site.attribute("group", 1),
        output_padding=spare,
    )
    for axis, size in enumerate(wanted):
        window = (weight.size(axis + 2) - 1) * dilations[axis] + 1
        whole = (x.size(axis + 2) - 1) * strides[axis] + window + added[axis]
        surplus = (whole - size).at_least(0)
        before = surplus // 2 if site.attribute("auto_pad") == "SAME_UPPER" else (surplus + 1) // 2
        y = y.slice(axis + 2, before, before + size)
    return y.name
