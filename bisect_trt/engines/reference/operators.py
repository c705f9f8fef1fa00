"""Gives a graph the result types of ONNX Runtime's own operators, which ONNX cannot infer."""

from __future__ import annotations

from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import ResultTypes, infer_types, schema_of


def learn_types(graph: Graph, ask: ResultTypes) -> None:
    """The model itself stays as it is."""
    if any(schema_of(graph.model, node) is None for node in graph.nodes):
        graph.types = infer_types(graph.model, graph.nodes, ask=ask)
