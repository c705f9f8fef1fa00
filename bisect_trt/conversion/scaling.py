"""Keeps a product with large results on its FP16 kernel, by dividing its weights.

A power of two changes no digit, unless it takes the weights down to where FP16 has fewer.
"""

from __future__ import annotations

import math

import numpy as np

from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import read_tensor
from bisect_trt.numerics.rounding import convert

_WEIGHTS_SECOND = frozenset("Conv ConvTranspose Gemm MatMul".split())
# Down to here, the smallest weights lose too few digits to add to the error of the usual ones.
_LEAST_USUAL_WEIGHT = 2.0**-12
_WEIGHTS_LOOKED_AT = 1 << 14


def divisor_for(graph: Graph, index: int, excess: float) -> int | None:
    """`excess` is how many times too large its results may get. None if no divisor will do."""
    node = graph.nodes[index]
    stored = [graph.stored_tensor(name) for name in node.input[1:] if name]
    if node.op_type not in _WEIGHTS_SECOND or any(tensor is None for tensor in stored):
        return None
    assert stored[0] is not None
    weights = read_tensor(stored[0], graph.weights_folder).reshape(-1)
    some = weights[np.random.default_rng(0).integers(weights.size, size=_WEIGHTS_LOOKED_AT)]
    sizes = np.abs(convert(some, np.float32))
    divisor = 1 << math.ceil(math.log2(excess))
    has_room = sizes.any() and np.median(sizes[sizes > 0]) / divisor >= _LEAST_USUAL_WEIGHT
    return divisor if has_room else None
