"""Renames the tensors of a model, bodies included, and strips what its author wrote into it."""

from __future__ import annotations

import itertools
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


def strip_text(model: onnx.ModelProto) -> None:
    """Leaves operator types, attributes and tensor names: nothing else that is text."""
    numbers = itertools.count()
    dimensions: dict[str, str] = {}
    for field in ("producer_name", "producer_version", "domain", "doc_string", "metadata_props"):
        model.ClearField(field)
    for graph in all_graphs(model.graph):
        graph.name = "graph"
        graph.ClearField("quantization_annotation")
        values = (*graph.input, *graph.output, *graph.value_info)
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        tensors = [attribute.t for attribute in attributes if attribute.HasField("t")]
        for item in (graph, *graph.node, *values, *graph.initializer, *tensors):
            item.ClearField("doc_string")
            item.ClearField("metadata_props")
        for attribute in attributes:
            attribute.ClearField("doc_string")
        for tensor in tensors:
            tensor.ClearField("name")
        for node in graph.node:
            node.name = f"{node.op_type}_{next(numbers)}"
        for value in values:
            value.type.ClearField("denotation")
            for dim in value.type.tensor_type.shape.dim:
                dim.ClearField("denotation")
                if dim.dim_param:
                    dim.dim_param = dimensions.setdefault(dim.dim_param, f"d{len(dimensions)}")
    used = {node.domain for node in all_nodes(model.graph.node)} | {"", "ai.onnx"}
    kept = [entry for entry in model.opset_import if entry.domain in used]
    model.ClearField("opset_import")
    model.opset_import.extend(kept)
