"""TensorRT's parser gets the shape wrong when a vector multiplies a batch of matrices."""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import operand

OP_TYPES = ("MatMul",)
TITLE = "with its vector as a matrix of one row"


def rewrite(site: Site) -> str:
    a, b = operand(site, 0), operand(site, 1)
    require(a.rank == 1 and b.rank > 2)
    return (a.unsqueeze(0) @ b).squeeze(b.rank - 2).name
