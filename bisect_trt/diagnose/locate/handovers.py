"""Chooses where one stretch ends and the next begins: where an engine seldom fuses across."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import numpy as np
from onnx import TensorProto

from bisect_trt.graph.index import Graph, bodies, spread
from bisect_trt.graph.offsets import added_constant
from bisect_trt.graph.types import LOW_FLOATS
from bisect_trt.numerics import noise
from bisect_trt.numerics.evaluation import Fact
from bisect_trt.thresholds import DROWNED, OFFSET_DOMINATES

_LONGEST_STRETCH = 16  # Of nodes that round, one after another. Longer than any norm's formula.
_MASK_TO_SOFTMAX = 3  # Nodes between them, such as a second mask, a Reshape or a Cast.
_FLOATS = LOW_FLOATS | {TensorProto.FLOAT}
_PICKS = frozenset({TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL})
_NO_NEAR_TIE = frozenset({"Equal", "Sign"})  # Against a constant, these look for a mask or a zero.
_HIDING = frozenset({"Concat", "Sigmoid", "Softmax"})  # Near an output, these drown a small value.
# Near zero, each of these is a multiple of its input plus this: Sigmoid is (x + 2) / 4.
_OFFSET_NEAR_ZERO = {
    "Sigmoid": 2.0,
    "HardSigmoid": 3.0,
    "Softplus": 1.4,
    "Exp": 1.0,
    "Softmax": 1.0,
    "LogSoftmax": 1.0,
}


def handovers(graph: Graph, nodes: Collection[int]) -> dict[str, bool]:
    """In order, each with whether a decision reads or makes it, which makes it the last to go.

    A stretch holds about one matrix product with all that is fused to it. Attention stays whole.
    """
    order = sorted(set(nodes) - graph.derived)
    products = {index for index in order if _is_product(graph, index)}
    pads = (index for index in order if graph.nodes[index].op_type == "Pad")
    products |= {index for index in pads if products.issuperset(graph.readers(index))}  # Fused.
    deciding = {index for index in order if decides(graph, index)}
    last = set(order) - graph.ancestors(graph.read_by(products))
    hiding = {index for index in last if _hides_small_values(graph, index)}
    chosen: dict[str, bool] = {}
    depths: dict[str, int] = {}  # How many nodes have rounded a tensor since the last handover.
    attention: set[str] = set()
    for index in order:
        op_type, reads = graph.nodes[index].op_type, graph.reads[index]
        moves = op_type in noise.EXACT_OPS or index in graph.quantizers
        depth = max((depths.get(name, 0) for name in reads), default=0)
        if not moves:
            depth += 1
        if op_type == "Softmax" or ((moves or op_type == "Cast") and attention.intersection(reads)):
            attention.update(graph.writes[index])
        joins = op_type in ("Add", "Sum") and sum(not graph.is_derived(n) for n in reads) > 1
        for name in graph.writes[index]:
            readers, element = set(graph.consumers.get(name, ())), graph.element_type(name)
            picked = index in deciding and element in _FLOATS | _PICKS
            decisive = picked or not deciding.isdisjoint(readers)
            wanted = decisive or depth >= _LONGEST_STRETCH or not hiding.isdisjoint(readers)
            wanted |= not products.isdisjoint(readers) and name not in attention
            wanted |= joins and len(readers) > 1
            if wanted and graph.can_mark(name) and (picked or (depth and element in _FLOATS)):
                chosen[name] = decisive
            else:
                depths[name] = depth
    return chosen


def drowned(graph: Graph, nodes: Collection[int], facts: Mapping[str, Fact]) -> list[str]:
    """Tensors that are added to something far larger, as a weak branch is to its skip."""
    found = []
    for index in sorted(set(nodes) - graph.derived):
        total = _size_of_sum(graph, index, facts)
        for name in graph.reads[index]:
            is_computed = name in facts and name in graph.producer and graph.can_mark(name)
            if is_computed and 0 < DROWNED * facts[name].typical < total:
                found.append(name)
    return found


def _size_of_sum(graph: Graph, index: int, facts: Mapping[str, Fact]) -> float:
    """Zero for a node that adds nothing to what it reads."""
    op_type, made = graph.nodes[index].op_type, graph.writes[index]
    if op_type in _OFFSET_NEAR_ZERO:
        return _OFFSET_NEAR_ZERO[op_type]
    if op_type not in ("Add", "Sub", "Sum") or made[0] not in facts:
        return 0.0
    return 0.0 if _reaches_a_softmax(graph, index) else facts[made[0]].typical


def _reaches_a_softmax(graph: Graph, index: int) -> bool:
    """Whether a sum feeds a Softmax. Then its large term is a mask, and attention stays whole."""
    near = spread([index], graph.readers, _MASK_TO_SOFTMAX)
    return any(graph.nodes[each].op_type == "Softmax" for each in near)


def that_fit(
    chosen: Mapping[str, bool], facts: Mapping[str, Fact], most: int, most_bytes: int
) -> list[str]:
    """Thins them out evenly. Those of decisions go only once they are too many by themselves."""

    def fit(names: list[str]) -> bool:
        size = 4 * sum(math.prod(facts[name].shape) for name in names)
        return len(names) <= most and size <= most_bytes

    known = [name for name in chosen if name in facts]
    kept = [name for name in known if chosen[name]]
    kept = kept if fit(kept) else []
    others, share = [name for name in known if name not in set(kept)], 1.0
    while True:
        names = kept + _evenly(others, int(share * len(others)))
        if fit(names):
            return names
        share *= 0.9


def _evenly(names: list[str], count: int) -> list[str]:
    return [names[(place + 1) * len(names) // count - 1] for place in range(count)]


def _hides_small_values(graph: Graph, index: int) -> bool:
    if graph.nodes[index].op_type in ("Add", "Sub"):
        added = added_constant(graph, index)
        return added is not None and np.abs(added).max(initial=0) > OFFSET_DOMINATES
    return graph.nodes[index].op_type in _HIDING


def _is_product(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    return node.op_type in (*noise.PRODUCTS, *noise.HOLD_PRODUCTS) or any(bodies(node))


def decides(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    looks_for_a_constant = node.op_type in _NO_NEAR_TIE and (
        len(node.input) == 1 or any(map(graph.is_derived, node.input))
    )
    if not noise.may_decide(node) or looks_for_a_constant:
        return False
    made = graph.element_type(graph.writes[index][0])
    to_float = node.op_type == "Cast" and made in (*_FLOATS, TensorProto.DOUBLE)
    return not to_float and any(graph.element_type(name) in _FLOATS for name in graph.reads[index])
