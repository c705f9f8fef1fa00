"""Gives an activation one type throughout, where Casts inside it would cost time.

An activation is a function of one tensor's elements, such as a GELU that was exported as five
nodes. The engine makes one kernel of it, whose input and result have 16 bits either way.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping

from bisect_trt.conversion.guards import shape_of
from bisect_trt.conversion.kept import Kept, Reason, in_float32
from bisect_trt.graph.elementwise import ELEMENTWISE
from bisect_trt.graph.index import Graph, clusters
from bisect_trt.numerics.evaluation import Fact

_WIDENED_BY_THE_ENGINE = frozenset({"Erf", "Gelu"})


def whole_activations(
    graph: Graph, lowered: Container[int], kept: Kept, facts: Mapping[str, Fact]
) -> Kept:
    """Of the `lowered` nodes, those in an activation that has a node in FP32 anyway."""
    names = []
    for activation in _activations(graph, facts):
        nodes = [graph.nodes[index] for index in sorted(activation) if index in lowered]
        if any(n.name in kept.wide or n.op_type in _WIDENED_BY_THE_ENGINE for n in nodes):
            names += [node.name for node in nodes]
    return in_float32(names, Reason.SPEED)


def _activations(graph: Graph, facts: Mapping[str, Fact]) -> Iterator[set[int]]:
    """A bias is left out, since it belongs to the product before it."""

    def is_scalar_constant(name: str) -> bool:
        return graph.is_derived(name) and math.prod(shape_of(graph, facts, name)) == 1

    argument: dict[int, str] = {}  # The one tensor of which a node's result is a function.
    for index, node in enumerate(graph.nodes):
        if node.op_type in ELEMENTWISE and index not in graph.derived:
            data = (name for name in graph.reads[index] if not is_scalar_constant(name))
            sources = {argument.get(graph.producer.get(name, -1), name) for name in data}
            if len(sources) == 1:
                argument[index] = sources.pop()

    def linked(index: int) -> Iterator[int]:
        return (i for i in graph.neighbours(index) if argument.get(i) == argument[index])

    return clusters(argument, linked)
