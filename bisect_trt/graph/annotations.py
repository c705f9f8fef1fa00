"""Annotations: the types and shapes that a file states for its inner tensors and its outputs.

An engine may trust one, so a stale annotation can make a healthy model wrong.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping

import onnx
from onnx import helper

from bisect_trt.core.experiment import Shape
from bisect_trt.graph.index import Graph
from bisect_trt.graph.rename import all_graphs
from bisect_trt.graph.types import dimensions, is_standard


def annotated(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """Those in bodies too. What is stated of a custom operator's results is part of the model."""
    for part in all_graphs(graph):
        made = {name for node in part.node if is_standard(node) for name in node.output}
        for value in (*part.value_info, *part.output):
            if value.name in made and value.type.HasField("tensor_type"):
                yield value


def drop_annotations(graph: onnx.GraphProto, names: Collection[str], known: Graph) -> None:
    """An output has to keep an element type, and gets the one that `known` infers."""
    dropped = set(names)
    for part in all_graphs(graph):
        for position in reversed(range(len(part.value_info))):
            if part.value_info[position].name in dropped:
                del part.value_info[position]
        for value in part.output:
            if value.name in dropped and value.type.HasField("tensor_type"):
                stated = value.type.tensor_type
                stated.ClearField("shape")
                stated.elem_type = known.element_type(value.name) or stated.elem_type


def without_stated_sizes(graph: Graph) -> Graph | None:
    """Inner tensors keep their stated types and ranks. None if no size is stated for any."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    values = (value for part in all_graphs(model.graph) for value in part.value_info)
    dims = [dim for value in values for dim in value.type.tensor_type.shape.dim]
    for dim in dims:
        dim.Clear()
    return Graph(model, graph.weights_folder) if dims else None


def stale_annotations(
    graph: Graph, shapes: Mapping[str, Shape]
) -> dict[str, tuple[onnx.TypeProto, onnx.TypeProto]]:
    """What is stated and what is true, where they differ. `shapes` are those of one real run."""
    true = _true_types(graph, shapes)
    sizes = {
        dim: size
        for name, value in graph.inputs.items()
        for dim, size in zip(dimensions(value.type) or (), shapes.get(name, ()), strict=False)
    }

    def contradicts(stated: onnx.TypeProto, real: onnx.TypeProto) -> bool:
        elements = {stated.tensor_type.elem_type, real.tensor_type.elem_type} - {0}
        dims, shape = dimensions(stated), dimensions(real)
        if len(elements) > 1 or dims is None or shape is None:
            return len(elements) > 1
        # Dimensions that share a name are said to be equal.
        return len(dims) != len(shape) or any(
            size != (dim if isinstance(dim, int) else sizes.setdefault(dim, size))
            for dim, size in zip(dims, shape, strict=True)
            if dim != "?" and isinstance(size, int)
        )

    return {
        value.name: (value.type, true[value.name])
        for value in annotated(graph.model.graph)
        if value.name in true and contradicts(value.type, true[value.name])
    }


def _true_types(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, onnx.TypeProto]:
    """No run shows the tensors inside a body, so theirs are inferred from those outside."""
    outer = {
        name: helper.make_tensor_type_proto(graph.element_type(name), shape)
        for name, shape in shapes.items()
    }
    model = onnx.ModelProto(
        ir_version=graph.model.ir_version, opset_import=graph.model.opset_import
    )
    owners = [
        index
        for index, node in enumerate(graph.nodes)
        if any(attribute.HasField("g") for attribute in node.attribute)
    ]
    model.graph.node.extend(graph.nodes[index] for index in owners)
    for name in set(graph.read_by(owners)).difference(graph.written_by(owners)):
        if name in graph.initializers:
            model.graph.initializer.append(graph.initializers[name])
        elif name in outer:
            model.graph.input.add(name=name, type=outer[name])
    drop_annotations(model.graph, [value.name for value in annotated(model.graph)], graph)
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)
    return {**{value.name: value.type for value in annotated(model.graph)}, **outer}
