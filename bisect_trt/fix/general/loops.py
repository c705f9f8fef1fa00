"""Loops that an engine refuses for what they carry: a list, or a tensor that grows."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper

from bisect_trt.fix.general._values import constant
from bisect_trt.fix.general.fold import Folder
from bisect_trt.fix.general.trips import COUNTER_TYPES, count_trips
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph, all_nodes, bodies, reads_of, spread
from bisect_trt.graph.inline import inline
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import Tensor, concat

_MOST_UNROLLED_NODES = 20_000  # A build of more takes many minutes.
_COLLECTED = "/collected"


def unroll(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    """Unrolls loops whose number of trips follows from weights, sizes and counters."""
    loops = _loops_at(graph, names)
    folded = Folder(graph).values(name for loop in loops for name in _counters(graph, loop))

    def rewrite(site: Site) -> list[str]:
        body = site.attribute("body")
        require(graph.index[site.node.name] not in graph.random)
        most = _MOST_UNROLLED_NODES // max(len(list(all_nodes(body.node))), 1)
        trips = count_trips(site, folded, most)
        require(trips)
        carried, collected = site.inputs[2:], []
        for trip in range(trips):
            given = (site.integers(trip), constant(site, np.array(True)), *carried)
            inputs = dict(zip((value.name for value in body.input), given, strict=True))
            results = inline(site, body, inputs)[1:]
            carried = results[: len(carried)]
            collected.append(
                [Tensor(site, 0, name).unsqueeze(0) for name in results[len(carried) :]]
            )
        return [*carried, *(concat(rows, 0).name for rows in zip(*collected, strict=True))]

    return editor.replace({loop.name for loop in loops}, rewrite)


def collect(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    """A list that gains one tensor at each trip, and is then joined, is what a Loop can collect."""
    loops, done = {loop.name for loop in _loops_at(graph, names)}, []
    for name in loops:
        loop = graph.nodes[graph.index[name]]
        for position in range(len(loop.input) - 2):
            if not _is_only_appended_to(graph, loop, position):
                continue
            readers = {graph.nodes[index].name for index in graph.consumers[loop.output[position]]}
            if set(editor.replace(readers, _joined)) != readers:
                return []
            element = graph.element_type(graph.writes[graph.index[min(readers)]][0])
            copy = next(node for node in editor.model.graph.node if node.name == name)
            _collect_in(copy, list(copy.output).index(loop.output[position]), element)
            done += [name, *readers]
    return done


def _loops_at(graph: Graph, names: Collection[str]) -> list[onnx.NodeProto]:
    named = (graph.index[name] for name in names if name in graph.index)
    nodes = (graph.nodes[index] for index in sorted(spread(named, graph.joined_by_lists)))
    return [node for node in nodes if node.op_type == "Loop"]


def _counters(graph: Graph, loop: onnx.NodeProto) -> list[str]:
    """The tensors that may have a part in the number of trips."""
    return [name for name in reads_of(loop) if graph.element_type(name) in COUNTER_TYPES]


def _is_only_appended_to(graph: Graph, loop: onnx.NodeProto, position: int) -> bool:
    body, start = next(bodies(loop)), graph.producer.get(loop.input[position + 2])
    if start is None or graph.nodes[start].op_type != "SequenceEmpty" or not loop.output[position:]:
        return False
    before, after = body.input[position + 2].name, body.output[position + 1].name
    inner = [node for node in body.node if not {before, after}.isdisjoint(reads_of(node))]
    if len(inner) != 1 or inner[0].op_type != "SequenceInsert" or any(inner[0].input[2:]):
        return False
    readers = {graph.nodes[index].op_type for index in graph.consumers[loop.output[position]]}
    is_joined = readers == {"ConcatFromSequence"} and loop.output[position] not in graph.outputs
    return is_joined and inner[0].output[0] == after


def _collect_in(loop: onnx.NodeProto, position: int, element: int) -> None:
    body = next(bodies(loop))
    append = next(node for node in body.node if body.output[position + 1].name in node.output)
    append.op_type, append.output[0] = "Identity", append.output[0] + _COLLECTED
    append.input[:] = append.input[1:2]
    loop.output.extend([""] * (len(body.output) - 1 - len(loop.output)))
    loop.output.append(loop.output[position] + _COLLECTED)
    body.output.append(helper.make_tensor_value_info(append.output[0], element, None))
    del loop.input[position + 2], body.input[position + 2]
    del loop.output[position], body.output[position + 1]


def _joined(site: Site) -> str:
    """From the collected tensor, whose first axis is the trips."""
    result = site.node.output[0]
    trips = Tensor(site, site.element_type(result), site.inputs[0] + _COLLECTED)
    stacks = site.attribute("new_axis", 0)
    axis = site.attribute("axis") % site.rank(result)
    rank = site.rank(result) if stacks else site.rank(result) + 1
    moved = trips.transpose(*range(1, axis + 1), 0, *range(axis + 1, rank))
    if stacks:
        return moved.op("Identity").name
    later = (moved.size(each) for each in range(axis + 2, rank))
    return moved.reshape(*[0] * axis, -1, *later).name
