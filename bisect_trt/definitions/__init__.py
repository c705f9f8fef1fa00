"""Says in standard ONNX what a plugin computes, so that it can be judged and replaced.

A definition is an ONNX function of the user's, or else one of ours. The engine is always given the
plugin's own node. The reference is given the definition's nodes, and treats them like any others.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import onnx

from bisect_trt.definitions import batched_nms, deformable_attention, efficient_nms, functions
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.site import Dimensions, Results, Site
from bisect_trt.graph.types import dimensions, is_standard

# By name alone, which is how TensorRT finds a plugin.
OURS: dict[str, Callable[[Site], Results]] = {
    "EfficientNMS_TRT": efficient_nms.define,
    "BatchedNMS_TRT": batched_nms.define,
    "BatchedNMSDynamic_TRT": batched_nms.define,
    "MultiscaleDeformableAttnPlugin_TRT": deformable_attention.define,
}


def defined_nodes(graph: Graph) -> list[onnx.NodeProto]:
    """Those in bodies too."""
    known = {*OURS, *(function.name for function in graph.model.functions)}
    nodes = (node for node in all_nodes(graph.nodes) if node.op_type in known)
    return [node for node in nodes if not is_standard(node)]


def put_in_place(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    """Replaces those of these nodes that have a definition, and returns their names."""

    def define(site: Site) -> Results:
        if function := functions.function_for(site.node, graph.model):
            return functions.inlined(site, function, editor.model)
        return OURS[site.node.op_type](site)

    defined = {node.name for node in defined_nodes(graph) if node.name and node.name in names}
    return editor.replace(defined, define)


def in_standard_onnx(graph: Graph) -> Graph:
    """With every definition in place. The graph itself, if it has no node that one defines."""
    if not (nodes := defined_nodes(graph)):
        return graph

    def describe(name: str) -> tuple[int, Dimensions | None]:
        return graph.element_type(name), dimensions(graph.types.get(name, onnx.TypeProto()))

    editor = Editor(graph, describe)
    if not put_in_place(graph, editor, {node.name for node in nodes}):
        return graph
    editor.model.ClearField("functions")
    return editor.graph()
