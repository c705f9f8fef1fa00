"""MaxUnpool's indices are flat places in the result, so it is a scatter into zeros."""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import filled, operand, optional, product

OP_TYPES = ("MaxUnpool",)
TITLE = "as a scatter into zeros"


def rewrite(site: Site) -> str:
    x, places, shape = operand(site, 0), operand(site, 1), optional(site, 2)
    kernels, rank = site.attribute("kernel_shape", ()), x.rank - 2
    strides, pads = site.attribute("strides", [1] * rank), site.attribute("pads", [0] * 2 * rank)
    require(len(kernels) == len(strides) == rank and len(pads) == 2 * rank)
    if shape is None:
        sizes = x.sizes[:2] + [
            (size - 1) * strides[axis] + (kernels[axis] - pads[axis] - pads[rank + axis])
            for axis, size in enumerate(x.sizes[2:])
        ]
    else:
        sizes = [shape.gather(axis) for axis in range(x.rank)]
    zeros = filled(x, 0, product(site, sizes))
    return zeros.op("ScatterElements", places.reshape(-1), x.reshape(-1)).reshape(*sizes).name
