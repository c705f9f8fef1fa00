"""Drops what nothing reads. A parser refuses an optional output or a node even then."""

from __future__ import annotations

from collections.abc import Collection

import onnx

from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph, all_nodes, bodies, reads_of
from bisect_trt.graph.rename import all_graphs
from bisect_trt.graph.types import formal_at, schema_of

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


def drop(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    model, done = editor.model, []
    before = {node.name for node in all_nodes(model.graph.node)}
    prune(model.graph)
    used = {value.name for part in all_graphs(model.graph) for value in part.output}
    used.update(name for node in all_nodes(model.graph.node) for name in node.input)
    for node in all_nodes(model.graph.node):
        before.discard(node.name)
        # The number of a batch normalisation's outputs says whether it trains.
        if node.name not in names or node.op_type == "BatchNormalization":
            continue
        if (schema := schema_of(model, node)) is None:
            continue
        kept = [
            name if name in used or formal_at(schema.outputs, i).option != _OPTIONAL else ""
            for i, name in enumerate(node.output)
        ]
        while not kept[-1]:
            kept.pop()
        if kept != list(node.output):
            node.output[:] = kept
            done.append(node.name)
    return [*done, *before.intersection(names)]


def prune(part: onnx.GraphProto) -> None:
    """Removes the nodes, weights and annotations that no output needs, in bodies too."""
    needed = {value.name for value in part.output}
    for position in reversed(range(len(part.node))):
        node = part.node[position]
        if needed.isdisjoint(node.output):
            del part.node[position]
            continue
        for body in bodies(node):
            prune(body)
        needed.update(reads_of(node))
    gone = {tensor.name for tensor in part.initializer} - needed
    made = {name for node in part.node for name in node.output}
    for items in (part.initializer, part.input, part.value_info):
        for position in reversed(range(len(items))):
            name = items[position].name
            if name in gone or (items is part.value_info and name not in made):
                del items[position]
