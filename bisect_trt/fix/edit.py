"""Replaces nodes of a graph and puts others between them. The graph itself is left as it is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

import onnx

from bisect_trt.fix.site import Describe, NotApplicableError, Site, require
from bisect_trt.graph.index import Graph, all_nodes, bodies
from bisect_trt.graph.types import opset_of


class Editor:
    def __init__(self, graph: Graph, describe: Describe) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(graph.model)
        self.model.graph.ClearField("node")
        self.model.graph.node.extend(graph.nodes)
        self.float32_nodes: list[str] = []
        self._folder = graph.weights_folder
        self._describe = describe
        self._taken = {*graph.inputs, *graph.initializers}
        for node in all_nodes(graph.nodes):
            self._taken.update((node.name, *node.input, *node.output))

    def graph(self) -> Graph:
        return Graph(self.model, self._folder)

    def replace(self, names: Collection[str], rewrite: Callable[[Site], str]) -> list[str]:
        """Inside bodies too. `rewrite` ends with the node that takes over the result."""
        done = []

        def replacement(node: onnx.NodeProto) -> list[onnx.NodeProto]:
            if node.name not in names:
                return [node]
            site = self._site(node)
            try:
                require(not any(node.output[1:]))
                result = rewrite(site)
            except NotApplicableError:
                return [node]
            assert site.nodes[-1].output == [result]
            self.float32_nodes += [
                node.name if name == site.nodes[-1].name else name for name in site.float32_nodes
            ]
            site.nodes[-1].name, site.nodes[-1].output[0] = node.name, node.output[0]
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
                site = self._site(node)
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

    def _site(self, node: onnx.NodeProto) -> Site:
        return Site(node, opset_of(self.model), self._describe, self._fresh)

    def _fresh(self, wish: str) -> str:
        name, count = wish, 1
        while name in self._taken:
            count += 1
            name = f"{wish}_{count}"
        self._taken.add(name)
        return name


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
