"""Keeps a product with large values on its FP16 kernel, by dividing its operands.

A power of two changes no digit, unless it takes the values down to where FP16 has fewer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from bisect_trt.graph.elementwise import ELEMENTWISE
from bisect_trt.graph.index import Graph, spread
from bisect_trt.graph.precision import Divisors
from bisect_trt.graph.weights import read_tensor
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.numerics.rounding import convert

STREAM_LINKS = frozenset("Add Cast Identity Reshape Sum Transpose".split())
_FROM_HIDDEN_VALUES = ELEMENTWISE | STREAM_LINKS | {"Concat", "Slice", "Split"}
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
    if for_data > 1 and (for_data > _MOST_FOR_DATA or not _ends_a_residual_block(graph, index)):
        return None
    for_weights = _power_of_two_from(excess.get(result, 1) / for_data)
    assert stored[0] is not None
    if _usual_size(graph, stored[0]) / for_weights < _LEAST_USUAL_WEIGHT:
        return None
    return Divisors(for_data, for_weights)


def _power_of_two_from(least: float) -> int:
    return 1 << math.ceil(math.log2(max(least, 1)))


def _ends_a_residual_block(graph: Graph, index: int) -> bool:
    """Only there do a product's data need no more than FP16's digits, nor its smallest values.

    They are hidden values, which other products have rounded already, and what is made of them is
    added to a skip connection. Raw features and a power spectrum are neither.
    """

    def sources(each: int) -> Iterator[int]:
        if each == index or _passes_values_on(graph, each):
            data = (name for name in graph.reads[each] if not graph.is_derived(name))
            yield from (graph.producer.get(name, -1) for name in data)

    def sums(each: int) -> Iterator[int]:
        return (i for i in graph.readers(each) if graph.nodes[i].op_type in STREAM_LINKS)

    origins = (i for i in spread([index], sources) if not _passes_values_on(graph, i))
    if not all(i >= 0 and graph.nodes[i].op_type in PRODUCTS for i in origins):
        return False
    before = graph.ancestors(graph.nodes[index].input[:1], by_value=True)
    earlier = {name for name in graph.read_by(before) if not graph.is_derived(name)}
    return not earlier.isdisjoint(graph.read_by(spread([index], sums) - {index}))


def _passes_values_on(graph: Graph, index: int) -> bool:
    """-1 stands for the source of a model's input."""
    return index >= 0 and graph.nodes[index].op_type in _FROM_HIDDEN_VALUES


def _usual_size(graph: Graph, tensor: onnx.TensorProto) -> float:
    weights = read_tensor(tensor, graph.weights_folder).reshape(-1)
    some = weights[np.random.default_rng(0).integers(weights.size, size=_WEIGHTS_LOOKED_AT)]
    sizes = np.abs(convert(some, np.float32))
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
