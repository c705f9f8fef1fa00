"""Cuts a model in three: the largest part that avoids some nodes, and what lies on either side."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from onnx import helper

from bisect_trt.experiment import Experiment
from bisect_trt.graph.extract import extract
from bisect_trt.graph.index import Graph, all_nodes, spread
from bisect_trt.graph.types import dimensions, onnx_type_named
from bisect_trt.numerics.evaluation import Fact

# No optimisation profile is known for what follows one of these.
SIZED_BY_DATA = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})


@dataclass(frozen=True, eq=False)
class Parts:
    before: Graph | None
    middle: Graph
    after: Graph | None


def partition(graph: Graph, avoided: Collection[int], facts: Mapping[str, Fact]) -> Parts | None:
    """None if nothing is left for the middle. `facts` are of one run of the whole model."""
    sized = [
        index
        for index in avoided
        if any(node.op_type in SIZED_BY_DATA for node in all_nodes([graph.nodes[index]]))
    ]
    # Only tensors can cross, so a sequence stays on one side with all that touches it.
    sequences = [name for name in graph.producer if name not in facts]
    outside = {*avoided, *graph.descendants(sized)}
    outside.update(i for n in sequences for i in (graph.producer[n], *graph.consumers[n]))
    shared = graph.derived - outside  # Each part computes its own constants and sizes.
    live = graph.ancestors(graph.outputs)

    def work(nodes: Collection[int]) -> int:
        tensors = [*graph.read_by(nodes), *graph.written_by(nodes)]
        weights = [graph.initializers[n].dims for n in tensors if n in graph.initializers]
        return sum(map(math.prod, [*weights, *(facts[n].shape for n in tensors if n in facts)]))

    stretches = [stretch & live - shared for stretch in _stretches(graph, outside)]
    if not (middle := max(stretches, key=work)):
        return None
    before = graph.ancestors(graph.read_by(middle)) - middle - shared
    own = (before, middle, live - before - middle - shared)

    def with_shared(nodes: set[int], results: Collection[str] = ()) -> set[int]:
        def sources(index: int) -> set[int]:
            return shared.intersection(graph.producer.get(n, -1) for n in graph.reads[index])

        return spread(nodes | shared.intersection(map(graph.producer.get, results)), sources)

    made = set(graph.written_by(before | middle))
    last = [name for name in graph.outputs if name not in made]
    groups = [with_shared(before), with_shared(middle), with_shared(own[2], last)]
    first, second = (
        [
            name
            for name in graph.written_by(own[position])
            if name in graph.outputs
            or any(reader in group for reader in graph.consumers[name] for group in later)
        ]
        for position, later in ((0, groups[1:]), (1, groups[2:]))
    )
    return Parts(
        _part(graph, groups[0], first, facts) if first else None,
        _part(graph, groups[1], second, facts),
        _part(graph, groups[2], last, facts) if last else None,
    )


def _stretches(graph: Graph, outside: set[int]) -> list[set[int]]:
    """Sets that no path leaves and enters again: each starts behind some of the outside nodes."""
    depth: list[int] = []  # The most outside nodes on any path to this one.
    for names in graph.reads:
        parents = (graph.producer[name] for name in names if name in graph.producer)
        depth.append(max((depth[p] + (p in outside) for p in parents), default=0))
    inside = set(range(len(graph.nodes))) - outside
    return [
        {index for index in inside if depth[index] <= level}
        - graph.ancestors(graph.written_by(index for index in outside if depth[index] < level))
        for level in {0, *(depth[index] for index in inside)}
    ]


def _part(graph: Graph, nodes: set[int], outputs: list[str], facts: Mapping[str, Fact]) -> Graph:
    model = extract(graph, Experiment(frozenset(nodes), tuple(outputs), {})).model
    model.metadata_props.extend(graph.model.metadata_props)
    held = {*graph.written_by(nodes), *graph.initializers}
    for number, name in enumerate(dict.fromkeys([*graph.read_by(nodes), *outputs])):
        if name in graph.inputs:
            model.graph.input.append(graph.inputs[name])
        elif name not in held:
            rank = len(facts[name].shape)
            known = dimensions(graph.types[name]) if name in graph.types else None
            dims = [
                size if isinstance(size, int) else f"cut{number}_{axis}"
                for axis, size in enumerate(
                    known if len(known or ()) == rank and known else "?" * rank
                )
            ]
            element = graph.element_type(name) or onnx_type_named(facts[name].dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, element, dims))
    for value in model.graph.output:
        if value.name in graph.declared_outputs:
            value.CopyFrom(graph.declared_outputs[value.name])
    return Graph(model, graph.weights_folder)
