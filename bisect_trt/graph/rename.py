"""Renames the tensors of a model, bodies included."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx

from bisect_trt.graph.index import all_nodes, bodies


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in all_nodes(graph.node):
        yield from bodies(node)


def rename_tensors(model: onnx.ModelProto, new_name: Callable[[str], str]) -> None:
    for graph in all_graphs(model.graph):
        for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            item.name = new_name(item.name)
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [name and new_name(name) for name in names]
