"""The constant that a node adds to its result."""

from __future__ import annotations

import math

import numpy as np

from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import read_tensor

_MOST_ELEMENTS = 1 << 16  # A larger one is a table, such as that of positions.


def added_constant(graph: Graph, index: int) -> np.ndarray | None:
    """In a shape that broadcasts to the result."""
    node = graph.nodes[index]
    operands = {"Add": node.input, "Sub": node.input, "Gemm": node.input[2:]}.get(node.op_type, ())
    for position, name in enumerate(operands):
        tensor = graph.stored_tensor(name)
        if tensor is not None and math.prod(tensor.dims) <= _MOST_ELEMENTS:
            value = read_tensor(tensor, graph.weights_folder).astype(np.float64)
            return -value if node.op_type == "Sub" and position else value
    return None
