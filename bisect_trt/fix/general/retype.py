"""Computes nodes in a type that the engine takes. The model's inputs and outputs keep theirs."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto

from bisect_trt.fix.general._values import cast
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph, bodies, spread
from bisect_trt.graph.site import NotApplicableError, Site, require
from bisect_trt.graph.types import formal_at, numpy_type, schema_of

_INT32, _INT64, _FLOAT = TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT
_DOUBLE, _BOOL = TensorProto.DOUBLE, TensorProto.BOOL
_SHORT = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16)
# TensorRT takes these between no two nodes, or only beside a quantiser.
_SPREADING = frozenset({*_SHORT, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64})

# These only pick or compare values, so any type that holds the values will do.
_PICKING = frozenset(
    """ArgMax ArgMin Cast Clip Concat DepthToSpace Equal Expand Flatten Gather
    GatherElements GatherND Greater GreaterOrEqual Identity Less LessOrEqual Max MaxPool Min Pad
    ReduceMax ReduceMin Relu Reshape ReverseSequence Shape Sign Size Slice SpaceToDepth Split
    Squeeze Tile TopK Transpose Trilu Unsqueeze Where""".split()
)
# These give the same whole numbers in any type, but for overflow.
_COUNTING = frozenset(
    """Abs Add CumProd CumSum Einsum Gemm MatMul Mul Neg ReduceL1 ReduceProd ReduceSum
    ReduceSumSquare ScatterElements ScatterND Sub""".split()
)
_INTEGER_ONLY = frozenset("BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Div Mod".split())
# No type lets TensorRT-RTX take the first four, and the others depend on the type itself.
_NEVER = frozenset(
    "Compress NonMaxSuppression NonZero Unique BitCast CastLike EyeLike RandomNormalLike "
    "RandomUniformLike Bernoulli".split()
)
Targets = Mapping[int, tuple[int, ...]]  # For a type, those to use instead, by preference.


def in_wider_integers(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    """Floats hold every byte too, for an operator that takes no wider integer."""
    targets: Targets = {
        **dict.fromkeys((TensorProto.UINT16, TensorProto.UINT32), (_INT64,)),
        **dict.fromkeys((*_SHORT, _BOOL), (_INT32, _FLOAT)),
    }
    return _retyped(graph, editor, names, targets)


def in_32_bits(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    targets: Targets = {_DOUBLE: (_FLOAT,), _INT64: (_INT32,), TensorProto.UINT64: (_INT32,)}
    return _retyped(graph, editor, names, targets)


def in_floats(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    return _retyped(graph, editor, names, dict.fromkeys((_INT32, _INT64), (_FLOAT,)))


def _retyped(graph: Graph, editor: Editor, names: Collection[str], targets: Targets) -> list[str]:
    def linked(index: int) -> list[int]:
        tensors = [
            name
            for name in (*graph.reads[index], *graph.writes[index])
            if name in graph.producer and graph.element_type(name) in _SPREADING & targets.keys()
        ]
        return [i for name in tensors for i in (graph.producer[name], *graph.consumers[name])]

    region = spread((graph.index[name] for name in names if name in graph.index), linked)
    twins: dict[str, tuple[str, int]] = {}  # The same values, and the type that they are in.
    wanted = {*names, *(graph.nodes[index].name for index in region)}

    def rewrite(site: Site) -> list[str]:
        with site.in_float32():
            return _node(site, graph.model, targets, twins)

    done = editor.replace(wanted, rewrite)
    return [] if set(names).isdisjoint(done) else done


def _node(
    site: Site, model: onnx.ModelProto, targets: Targets, twins: dict[str, tuple[str, int]]
) -> list[str]:
    node, schema = site.node, schema_of(model, site.node)
    if schema is None or node.domain or node.op_type in _NEVER or any(bodies(node)):
        raise NotApplicableError

    def read(name: str, element: int) -> str:
        twin, held = twins.get(name, ("", 0))
        if not twin or site.element_type(name) == element:
            return cast(site, name, element)
        return twin if held == element else site.op("Cast", twin, to=element)

    if node.op_type == "Cast":
        source, result = site.inputs[0], site.attribute("to")
        require(source in twins or site.constant(source) is not None or result in _SPREADING)
        if result not in _SPREADING.intersection(targets):
            require(site.element_type(source) in targets)
            return [read(source, result)]
        wide = _INT64 if result in (TensorProto.UINT16, TensorProto.UINT32) else _INT32
        return [_narrowed(site, 0, read(source, wide), wide, wraps=True, twins=twins)]

    inputs = [formal_at(schema.inputs, position) for position in range(len(site.inputs))]
    chosen = {
        formal.type_str: target
        for formal, name in zip(inputs, site.inputs, strict=True)
        if name and (target := _target(node.op_type, site.element_type(name), formal, targets))
    }
    require(chosen)
    operands = [
        read(name, chosen[formal.type_str]) if name and formal.type_str in chosen else name
        for formal, name in zip(inputs, site.inputs, strict=True)
    ]
    results = site.op_with(len(node.output), node.op_type, *operands)
    site.nodes[-1].attribute.extend(node.attribute)
    for position, name in enumerate(node.output):
        if name and (held := chosen.get(formal_at(schema.outputs, position).type_str)):
            wraps = node.op_type not in _PICKING
            results[position] = _narrowed(
                site, position, results[position], held, wraps=wraps, twins=twins
            )
    return results


def _target(
    op_type: str, element: int, formal: onnx.defs.OpSchema.FormalParameter, targets: Targets
) -> int:
    """Zero if this input has to keep its type."""
    if formal.name == "axes":
        return 0
    for target in targets.get(element, ()):
        exact = _PICKING if element == _BOOL else _PICKING | _COUNTING
        same = element == _DOUBLE or op_type in exact
        same = same or (op_type in _INTEGER_ONLY and target != _FLOAT)
        if same and f"tensor({TensorProto.DataType.Name(target).lower()})" in formal.types:
            return target
    return 0


def _narrowed(
    site: Site,
    position: int,
    value: str,
    held: int,
    *,
    wraps: bool,
    twins: dict[str, tuple[str, int]],
) -> str:
    """Back in the output's own type. An overflow wraps around as it does there."""
    name = site.node.output[position]
    element = site.element_type(name)
    if wraps and element in _SPREADING - {TensorProto.UINT64}:
        if held == _FLOAT:
            value, held = site.op("Cast", value, to=_INT32), _INT32
        limits = np.iinfo(numpy_type(element))
        low, count = site.number(limits.min, held), site.number(2**limits.bits, held)
        value = site.op("Add", site.op("Mod", site.op("Sub", value, low), count), low)
    if element in _SPREADING:
        twins[name] = value, held
    return site.op("Cast", value, to=element)
