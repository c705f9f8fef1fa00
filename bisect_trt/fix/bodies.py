"""Names and types inside bodies, which a graph keeps no account of."""

from __future__ import annotations

import contextlib

import onnx

from bisect_trt.graph.annotations import annotated, drop_annotations
from bisect_trt.graph.index import Graph, all_nodes, bodies, name_uniquely


def with_inner_names(graph: Graph) -> Graph:
    """A nameless node of a body gets the name under which a finding knows it."""
    if all(node.name for node in all_nodes(graph.nodes)):
        return graph
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    for node in all_nodes(model.graph.node):
        for body in bodies(node):
            name_uniquely(list(body.node))
    return Graph(model, graph.weights_folder)


def inner_types(graph: Graph) -> dict[str, onnx.TypeProto]:
    """Two bodies may each have a tensor of one name. It is left out unless they agree."""
    if not any(any(bodies(node)) for node in graph.nodes):
        return {}
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    model.graph.ClearField("node")
    model.graph.node.extend(graph.nodes)
    drop_annotations(model.graph, [value.name for value in annotated(model.graph)], graph)
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)
    types: dict[str, onnx.TypeProto] = {}
    for body in (body for node in all_nodes(model.graph.node) for body in bodies(node)):
        found = {value.name: value.type for value in (*body.input, *body.value_info, *body.output)}
        for tensor in body.initializer:
            found[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        for name, value_type in found.items():
            if types.setdefault(name, value_type) != value_type:
                types[name] = onnx.TypeProto()
    return types
