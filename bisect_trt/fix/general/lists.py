"""Replaces a list whose length is known with the tensors that it holds."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection

import numpy as np
import onnx

from bisect_trt.fix.general.fold import Folder
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph, spread
from bisect_trt.graph.site import NotApplicableError, Site, require
from bisect_trt.graph.tensor import Tensor, concat, tensor

_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")
_CHANGES = ("Identity", "SequenceErase", "SequenceInsert")
Item = Callable[[], Tensor]  # Adds its nodes only when it is needed.


def resolve(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    named = (graph.index[name] for name in names if name in graph.index)
    nodes = [graph.nodes[index] for index in spread(named, graph.joined_by_lists)]
    if not (readers := {node.name for node in nodes if node.op_type in _READERS}):
        return []
    lists = _Lists(graph, nodes)
    if set(editor.replace(readers, lists.read)) != readers:
        return []
    return [node.name for node in nodes]


class _Lists:
    def __init__(self, graph: Graph, nodes: Collection[onnx.NodeProto]) -> None:
        self._graph = graph
        last = (node.input[-1] for node in nodes if node.input[1:])
        integers = (name for name in last if graph.element_type(name) != onnx.TensorProto.FLOAT)
        self._folded = Folder(graph).values(integers)

    def read(self, site: Site) -> str:
        items = self._items(site, site.inputs[0])
        if site.node.op_type == "SequenceLength":
            return site.integers(len(items))
        if site.node.op_type == "SequenceAt":
            return items[self._position(site, site.inputs[1], len(items))]().op("Identity").name
        require(items)
        axis, tensors = site.attribute("axis"), [item() for item in items]
        if site.attribute("new_axis", 0):
            tensors = [each.unsqueeze(axis) for each in tensors]
        return concat(tensors, axis).op("Identity").name

    def _items(self, site: Site, name: str) -> list[Item]:
        changes = []
        while (node := self._maker(name)).op_type in _CHANGES:
            changes.append(node)
            name = node.input[0]
        if node.op_type == "SplitToSequence":
            items = self._pieces(site, node)
        else:
            require(node.op_type in ("SequenceConstruct", "SequenceEmpty"))
            items = [functools.partial(tensor, site, each) for each in node.input]
        for node in reversed(changes):
            if node.op_type == "SequenceErase":
                require(items)
                at = self._position(site, node.input[1], len(items)) if any(node.input[1:]) else -1
                del items[at]
            elif node.op_type == "SequenceInsert":
                at = self._value(site, node.input[2]).item() if any(node.input[2:]) else len(items)
                items.insert(at, functools.partial(tensor, site, node.input[1]))
        return items

    def _pieces(self, site: Site, split: onnx.NodeProto) -> list[Item]:
        given = {attribute.name: attribute.i for attribute in split.attribute}
        x, axis = tensor(site, split.input[0]), given.get("axis", 0)
        lengths = self._value(site, split.input[1]) if any(split.input[1:]) else np.array(1)
        if lengths.ndim:
            ends = [0, *itertools.accumulate(lengths.tolist())]
        else:
            require(lengths > 0)
            ends = [*range(0, int(x.size(axis)), int(lengths)), int(x.size(axis))]
        if not any(split.input[1:]) and not given.get("keepdims", 1):
            return [functools.partial(x.gather, start, axis) for start in ends[:-1]]
        return [functools.partial(x.slice, axis, *pair) for pair in itertools.pairwise(ends)]

    def _maker(self, name: str) -> onnx.NodeProto:
        require(name in self._graph.producer)
        return self._graph.nodes[self._graph.producer[name]]

    def _position(self, site: Site, name: str, length: int) -> int:
        position = int(self._value(site, name).item())
        require(-length <= position < length)
        return position

    def _value(self, site: Site, name: str) -> np.ndarray:
        if (value := self._folded.get(name, site.constant(name))) is None:
            raise NotApplicableError
        return value
