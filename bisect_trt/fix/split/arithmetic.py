"""Estimates how many multiplications, additions and comparisons each node takes on one input."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

import onnx
from onnx import helper

from bisect_trt.core.experiment import Shape
from bisect_trt.graph.index import Graph, all_nodes, bodies, reads_of
from bisect_trt.graph.types import dimensions, onnx_type_named
from bisect_trt.numerics import noise
from bisect_trt.numerics.evaluation import Fact

_MOVING = frozenset(
    """Cast Concat Constant ConstantOfShape DepthToSpace Dropout Expand Flatten Gather
    GatherElements GatherND Identity Pad Range Reshape ScatterElements ScatterND Shape Size Slice
    SpaceToDepth Split Squeeze Tile Transpose Unsqueeze""".split()
)
_PER_RESULT = {"GridSample": 8, "RoiAlign": 32}  # Four corners, of one or of four samples.
_AS_PRODUCT = {
    **dict.fromkeys(("ConvInteger", "DeformConv", "FusedConv"), "Conv"),
    **dict.fromkeys(("Attention", "FusedMatMul", "MatMulInteger", "MatMulNBits"), "MatMul"),
    "FusedGemm": "Gemm",
}
_ENDLESS = 1 << 20  # A Loop with more trips than this relies on its condition.


def arithmetic(graph: Graph, facts: Mapping[str, Fact]) -> list[int]:
    """The count for each node. What follows from weights and sizes alone counts for nothing."""
    shapes = {name: tuple(tensor.dims) for name, tensor in graph.initializers.items()}
    shapes.update((name, fact.shape) for name, fact in facts.items())
    counts = []
    for index, node in enumerate(graph.nodes):
        if index in graph.derived:
            counts.append(0)
        elif any(bodies(node)):
            counts.append(_in_bodies(graph, node, facts, shapes))
        else:
            counts.append(_of(node, shapes))
    return counts


def _of(node: onnx.NodeProto, shapes: Mapping[str, Shape]) -> int:
    read, made = ([shapes.get(n, ()) for n in names if n] for names in (node.input, node.output))
    if node.op_type in _MOVING or not (read and made):
        return 0
    results = math.prod(made[0])
    with contextlib.suppress(IndexError, KeyError, ValueError):  # A shape in a body is unknown.
        if node.op_type in ("GRU", "LSTM", "RNN"):
            return 2 * math.prod(read[0][:2]) * (math.prod(read[1]) + math.prod(read[2]))
        if node.op_type in noise.PRODUCTS or node.op_type in _AS_PRODUCT:
            kind = _AS_PRODUCT.get(node.op_type, node.op_type)
            product = onnx.NodeProto(op_type=kind, attribute=node.attribute)
            return 2 * results * noise.terms_of(product, read)
    if node.op_type in _PER_RESULT:
        return results * _PER_RESULT[node.op_type]
    return max(results, math.prod(read[0]))


def _in_bodies(
    graph: Graph, node: onnx.NodeProto, facts: Mapping[str, Fact], outer: Mapping[str, Shape]
) -> int:
    """By inferred shapes, with 1 for a size that is not known. An If counts its longer branch."""
    alone = onnx.ModelProto(ir_version=graph.model.ir_version)
    alone.opset_import.extend(graph.model.opset_import)
    alone.graph.node.append(node)
    for name in reads_of(node):
        element = graph.element_type(name)
        if name in facts:
            element = element or onnx_type_named(facts[name].dtype)
        if element and name in outer:
            alone.graph.input.append(helper.make_tensor_value_info(name, element, outer[name]))
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        alone = onnx.shape_inference.infer_shapes(alone)
    shapes = {name: outer[name] for name in reads_of(node) if name in outer}
    for body in (body for inner in all_nodes(alone.graph.node) for body in bodies(inner)):
        shapes.update((tensor.name, tuple(tensor.dims)) for tensor in body.initializer)
        for value in (*body.input, *body.value_info, *body.output):
            dims = dimensions(value.type) or ()
            shapes[value.name] = tuple(size if isinstance(size, int) else 1 for size in dims)
    once = max(sum(_of(inner, shapes) for inner in all_nodes(body.node)) for body in bodies(node))
    return once * _trips(graph, node, facts, outer)


def _trips(
    graph: Graph, node: onnx.NodeProto, facts: Mapping[str, Fact], shapes: Mapping[str, Shape]
) -> int:
    if node.op_type == "If":
        return 1
    if node.op_type == "Loop":
        limit = facts[node.input[0]].values if node.input[0] in facts else None
        if (stored := graph.stored_tensor(node.input[0])) is not None:
            limit = tuple(onnx.numpy_helper.to_array(stored).reshape(-1).tolist())
        if limit and limit[0] < _ENDLESS:
            return max(limit[0], 0)
    return max((*shapes.get(node.output[-1], ())[:1], 1))  # The length of what it collects.
