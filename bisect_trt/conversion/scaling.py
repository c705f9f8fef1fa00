"""Keeps a product with large values on its FP16 kernel, by dividing its operands.

A power of two changes no digit, unless it takes the values down to where FP16 has fewer.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx

from bisect_trt.graph.index import Graph
from bisect_trt.graph.precision import Divisors
from bisect_trt.graph.weights import read_tensor
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.numerics.rounding import convert

_WEIGHTS_SECOND = frozenset("Conv ConvTranspose Gemm MatMul".split())
# Down to here, the smallest weights lose too few digits to add to the error of the usual ones.
_LEAST_USUAL_WEIGHT = 2.0**-12
_WEIGHTS_LOOKED_AT = 1 << 14
# Unlike weights, data cannot all be seen. This much costs digits only to values under 0.001.
_MOST_FOR_DATA = 16


def divisors_for(graph: Graph, index: int, excess: Mapping[str, float]) -> Divisors | None:
    """`excess` tells how many times too large some of its tensors may get. None if none will do."""
    node = graph.nodes[index]
    stored = [graph.stored_tensor(name) for name in node.input[1:] if name]
    if node.op_type not in _WEIGHTS_SECOND or any(tensor is None for tensor in stored):
        return None
    data, result = node.input[0], node.output[0]
    if not excess.keys() <= {data, result}:
        return None

    for_data = _power_of_two_from(excess.get(data, 1))
    if for_data > 1 and (for_data > _MOST_FOR_DATA or not _follows_a_product(graph, data)):
        return None
    for_weights = _power_of_two_from(excess.get(result, 1) / for_data)
    assert stored[0] is not None
    if _usual_size(graph, stored[0]) / for_weights < _LEAST_USUAL_WEIGHT:
        return None
    return Divisors(for_data, for_weights)


def _power_of_two_from(least: float) -> int:
    return 1 << math.ceil(math.log2(max(least, 1)))


def _follows_a_product(graph: Graph, name: str) -> bool:
    """Large values that no layer has made are raw features, such as prices. They have no bound."""
    ancestors = graph.ancestors([name], by_value=True) - graph.derived
    return any(graph.nodes[index].op_type in PRODUCTS for index in ancestors)


def _usual_size(graph: Graph, tensor: onnx.TensorProto) -> float:
    weights = read_tensor(tensor, graph.weights_folder).reshape(-1)
    some = weights[np.random.default_rng(0).integers(weights.size, size=_WEIGHTS_LOOKED_AT)]
    sizes = np.abs(convert(some, np.float32))
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
