"""Each pixel is the sum of the blocks that cover it: at most one for each place in the kernel."""

from __future__ import annotations

import itertools
import math

from bisect_trt.fix.rewrites._windows import inside, taken, windows
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import count_to, operand

OP_TYPES = ("Col2Im",)
TITLE = "as gathers of the blocks over each pixel"
_MOST_AXES = 3  # Each takes two dimensions, and a tensor in TensorRT has at most eight.


def rewrite(site: Site) -> str:
    x, image = operand(site, 0), operand(site, 1)
    kernels = operand(site, 2).known.reshape(-1).tolist()
    rank = len(kernels)
    require(rank <= _MOST_AXES)
    slides = windows(site, [image.gather(axis) for axis in range(rank)], kernels)
    # ONNX Runtime misplaces the blocks under a dilation, except in two dimensions.
    require(rank == 2 or all(slide.dilation == 1 for slide in slides))
    batch, channels = x.size(0), x.size(1) // math.prod(kernels)
    with site.in_float32():
        y = x.widened().reshape(batch, channels, *kernels, *(slide.count for slide in slides))
        y = y.transpose(0, 1, *itertools.chain(*((2 + i, 2 + rank + i) for i in range(rank))))
        y = y.reshape(batch, channels, *(slide.count * slide.kernel for slide in slides))
        for axis, slide in enumerate(slides):
            within = count_to(site, slide.kernel)
            start = (count_to(site, slide.size) + slide.before).unsqueeze(
                1
            ) - within * slide.dilation
            block = start // slide.stride
            covers = (block * slide.stride).equals(start) & inside(block, slide.count)
            y = taken(y, axis + 2, rank - 1 - axis, within * slide.count + block, covers, 0)
            y = y.reduce("Sum", axis + 3)
    return y.cast(x.element).name
