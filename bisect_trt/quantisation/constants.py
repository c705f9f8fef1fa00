"""The values of tensors that follow from weights alone."""

from __future__ import annotations

import numpy as np
from onnx.reference import ReferenceEvaluator

from bisect_trt.graph.index import Graph, bodies
from bisect_trt.graph.types import is_standard, opset_of
from bisect_trt.graph.weights import read_tensor


def constant(graph: Graph, name: str) -> np.ndarray | None:
    """None if it depends on an input. Exporters leave Casts and Transposes after their weights."""
    if name in graph.initializers:
        return read_tensor(graph.initializers[name], graph.weights_folder)
    if not graph.is_derived(name):
        return None
    index = graph.producer[name]
    node = graph.nodes[index]
    if index in graph.literals and node.attribute[0].name == "value":
        return read_tensor(node.attribute[0].t, graph.weights_folder)
    read = {each: constant(graph, each) for each in graph.reads[index]}
    if any(value is None for value in read.values()) or any(bodies(node)) or not is_standard(node):
        return None
    opsets = {node.domain: opset_of(graph.model, node.domain)}
    try:
        return np.asarray(ReferenceEvaluator(node, opsets=opsets).run([name], read)[0])  # type: ignore[index]
    except Exception:  # The evaluator lacks some operators, and raises whatever NumPy does.
        return None
