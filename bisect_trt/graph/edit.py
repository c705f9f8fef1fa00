"""Replaces nodes of a graph and puts others between them. The graph itself is left as it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_trt.graph.index import Graph, all_nodes, bodies, reads_of
from bisect_trt.graph.site import Describe, NotApplicableError, Results, Site, require
from bisect_trt.graph.types import opset_of
from bisect_trt.graph.weights import read_tensor

_LITERAL_TYPES = {"value_int": np.int64, "value_float": np.float32}


class Editor:
    """A copy of a graph's model, changed one node at a time."""

    def __init__(self, graph: Graph, describe: Describe) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(graph.model)
        self.model.graph.ClearField("node")
        self.model.graph.node.extend(graph.nodes)
        self.float32_nodes: list[str] = []
        self._folder = graph.weights_folder
        self._describe = describe
        self._constants = _constants(graph.model.graph)
        self._taken = {*graph.inputs, *graph.initializers}
        for node in all_nodes(graph.nodes):
            self._taken.update((node.name, *node.input, *node.output))

    def graph(self) -> Graph:
        return Graph(self.model, self._folder)

    def replace(self, names: Collection[str], rewrite: Callable[[Site], Results]) -> list[str]:
        """Inside bodies too. `rewrite` gives the tensors that take over the node's results."""
        done = []

        def replacement(node: onnx.NodeProto) -> list[onnx.NodeProto]:
            if node.name not in names:
                return [node]
            site = self.site(node)
            try:
                _hand_over(site, rewrite(site))
            except NotApplicableError:
                return [node]
            last = site.nodes[-1]
            self.float32_nodes += [node.name if n == last.name else n for n in site.float32_nodes]
            last.name = node.name
            done.append(node.name)
            return site.nodes

        _expand(self.model.graph, replacement)
        return done

    def insert_after(
        self, tensors: Collection[str], build: Callable[[Site, str], str]
    ) -> list[str]:
        """Each tensor keeps its name, and now comes out of what `build` makes of it."""
        done = []

        def followed(node: onnx.NodeProto) -> list[onnx.NodeProto]:
            added: list[onnx.NodeProto] = []
            for position, name in enumerate(node.output):
                if name not in tensors:
                    continue
                site = self.site(node)
                try:
                    build(site, name)
                except NotApplicableError:
                    continue
                node.output[position] = before = self._fresh(f"{name}/before_barrier")
                for inner in all_nodes(site.nodes):
                    inner.input[:] = [before if read == name else read for read in inner.input]
                site.nodes[-1].output[0] = name
                added += site.nodes
                done.append(name)
            return [node, *added]

        _expand(self.model.graph, followed)
        return done

    def insert_before(self, names: Collection[str], build: Callable[[Site, str], str]) -> list[str]:
        """Gives each of these nodes its first input by way of `build`. Other readers keep theirs.

        Nodes that share an input get it one after another, or an engine would merge the copies.
        """
        done = []
        latest: dict[str, str] = {}

        def preceded(node: onnx.NodeProto) -> list[onnx.NodeProto]:
            if node.name not in names:
                return [node]
            site, shared = self.site(node), node.input[0]
            try:
                result = build(site, shared)
            except NotApplicableError:
                return [node]
            source = latest.get(shared, shared)
            for inner in all_nodes(site.nodes):
                inner.input[:] = [source if read == shared else read for read in inner.input]
            node.input[0] = latest[shared] = result
            done.append(node.name)
            return [*site.nodes, node]

        _expand(self.model.graph, preceded)
        return done

    def site(self, node: onnx.NodeProto) -> Site:
        return Site(node, opset_of(self.model), self._describe, self._fresh, self._constant)

    def _constant(self, name: str) -> np.ndarray | None:
        found = self._constants.get(name)
        return None if found is None else read_tensor(found, self._folder)

    def _fresh(self, wish: str) -> str:
        name, count = wish, 1
        while name in self._taken:
            count += 1
            name = f"{wish}_{count}"
        self._taken.add(name)
        return name


def _hand_over(site: Site, given: Results) -> None:
    """Gives the results the names of the node's outputs, and drops the nodes that none needs."""
    results = [given] if isinstance(given, str) else list(given)
    results += [""] * (len(site.node.output) - len(results))
    pairs = [pair for pair in zip(results, site.node.output, strict=False) if pair[1]]
    wanted = [result for result, _ in pairs]
    require(wanted and all(wanted))

    read: set[str] = set()
    kept = []
    for node in reversed(site.nodes):
        if any(name in read or name in wanted for name in node.output):
            kept.append(node)
            read.update(reads_of(node))
    site.nodes[:] = kept[::-1]
    names = {node.name for node in kept}
    site.float32_nodes[:] = [name for name in site.float32_nodes if name in names]

    for result, name in pairs:
        maker = next((node for node in kept if result in node.output), None)
        if maker is None or result in read or wanted.count(result) > 1:
            result, maker = site.op("Identity", result), site.nodes[-1]
        maker.output[list(maker.output).index(result)] = name


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Two bodies may each define one name, and then it says nothing."""
    parts = [graph, *(body for node in all_nodes(graph.node) for body in bodies(node))]
    found = {tensor.name: tensor for part in parts for tensor in part.initializer}
    definitions: Counter[str] = Counter()
    for part in parts:
        definitions.update({value.name for value in (*part.input, *part.initializer)})
        definitions.update(name for node in part.node for name in node.output)
    for node in all_nodes(graph.node):
        if node.op_type == "Constant" and node.attribute:
            attribute = node.attribute[0]
            if attribute.HasField("t"):
                found[node.output[0]] = attribute.t
            elif dtype := _LITERAL_TYPES.get(attribute.name.removesuffix("s")):
                value = np.array(helper.get_attribute_value(attribute), dtype)
                found[node.output[0]] = numpy_helper.from_array(value)
    return {name: tensor for name, tensor in found.items() if definitions[name] == 1}


def _expand(
    graph: onnx.GraphProto, each: Callable[[onnx.NodeProto], Iterable[onnx.NodeProto]]
) -> None:
    expanded = onnx.GraphProto()
    for node in graph.node:
        for body in bodies(node):
            _expand(body, each)
        expanded.node.extend(each(node))
    graph.ClearField("node")
    graph.node.extend(expanded.node)
