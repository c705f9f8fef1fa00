"""The sizes and ranks that hold on every input that a model takes.

Runs cannot show that, however many of them agree. Either ONNX infers it, or nothing that can
change a size comes before the tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from bisect_trt.fix.sizing import may_resize
from bisect_trt.graph.annotations import annotated, drop_annotations
from bisect_trt.graph.index import Graph, bodies
from bisect_trt.graph.types import dimensions, fixed_shape, is_standard
from bisect_trt.numerics.evaluation import Fact

# The rarer operators whose result is sized by values, from the operand at this position on.
_ALSO_SIZED_BY_VALUES = {
    **dict.fromkeys(
        "BlackmanWindow HammingWindow HannWindow ImageDecoder MelWeightMatrix".split(), 0
    ),
    **dict.fromkeys("StringNormalizer StringSplit".split(), 0),
    **dict.fromkeys("AffineGrid CenterCropPad Col2Im DFT STFT Upsample".split(), 1),
    **dict.fromkeys("SequenceAt SequenceErase SplitToSequence".split(), 1),
    **dict.fromkeys("MaxUnpool SequenceInsert".split(), 2),
}


class Proven:
    """`facts` are of any one run of the whole model."""

    def __init__(self, graph: Graph, facts: Mapping[str, Fact]) -> None:
        self._graph, self._facts = graph, facts
        self._varying = _may_vary(graph)
        self._any_rank = self._may_change_rank()
        # ONNX gives up at a rank that it cannot infer, so it is told those that cannot change.
        told: dict[str, Sequence[int | None]] = {}
        for name in graph.producer.keys() & facts.keys() - self._any_rank:
            shape = facts[name].shape
            told[name] = [None] * len(shape) if name in self._varying else shape
        self._dims = _inferred(graph, told)

    def has_one_rank(self, name: str) -> bool:
        return name not in self._any_rank

    def has_one_size(self, name: str, axis: int) -> bool:
        shape, dims = self._facts[name].shape, self._dims.get(name, ())
        if name not in self._varying:
            return True
        return len(dims) == len(shape) and dims[axis] == shape[axis]

    def _may_change_rank(self) -> set[str]:
        """What follows a branch, a loop or a Squeeze with no axes, until ONNX knows a rank."""
        graph, ranked = self._graph, _inferred(self._graph, {})
        found = {name for name, value in graph.inputs.items() if dimensions(value.type) is None}
        for node, reads, writes in zip(graph.nodes, graph.reads, graph.writes, strict=True):
            squeezes_all = node.op_type == "Squeeze" and not (node.attribute or any(node.input[1:]))
            if squeezes_all or any(bodies(node)) or not found.isdisjoint(reads):
                found.update(n for n in writes if n in self._varying and n not in ranked)
        return found


def _may_vary(graph: Graph) -> set[str]:
    """The tensors that follow a dynamic axis, or a node that may size its result by values."""
    free = [name for name, value in graph.inputs.items() if fixed_shape(value.type) is None]
    computing = set(range(len(graph.nodes))) - graph.derived
    sources = {
        *(reader for name in free for reader in graph.consumers[name]),
        *may_resize(graph, computing),
        *(index for index in computing if _may_also_resize(graph, graph.nodes[index])),
    }
    return {*free, *graph.written_by(graph.descendants(sources))}


def _may_also_resize(graph: Graph, node: onnx.NodeProto) -> bool:
    if not is_standard(node):
        return True
    first = 1 if node.op_type.startswith("Reduce") else _ALSO_SIZED_BY_VALUES.get(node.op_type)
    return first is not None and not all(map(graph.is_derived, filter(None, node.input[first:])))


def _inferred(
    graph: Graph, told: Mapping[str, Sequence[int | None]]
) -> dict[str, tuple[int | str, ...]]:
    """Without the file's annotations, which may hold the sizes of one traced input."""
    model = onnx.ModelProto(
        ir_version=graph.model.ir_version, opset_import=graph.model.opset_import
    )
    part = model.graph
    part.node.extend(graph.nodes)
    part.initializer.extend(graph.initializers.values())
    part.input.extend(graph.model.graph.input)
    drop_annotations(part, [value.name for value in annotated(part)], graph)
    custom = graph.written_by(i for i, node in enumerate(graph.nodes) if not is_standard(node))
    stated = {name: graph.types[name] for name in custom if name in graph.types}
    for name, shape in told.items():
        is_stated = name in stated and dimensions(stated[name]) is not None
        if graph.element_type(name) and not is_stated:
            stated[name] = helper.make_tensor_type_proto(graph.element_type(name), shape)
    part.value_info.extend(helper.make_value_info(*each) for each in stated.items())
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    found = {value.name: dimensions(value.type) for value in model.graph.value_info}
    return {name: dims for name, dims in found.items() if dims is not None}
