"""Takes the nodes of an If out of their branches."""

from __future__ import annotations

from collections.abc import Collection

import onnx

from bisect_trt.fix.general.fold import Folder
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph, all_nodes, reads_of
from bisect_trt.graph.inline import inline
from bisect_trt.graph.site import NotApplicableError, Site, require
from bisect_trt.graph.types import formal_at, is_standard, schema_of

_SIDES = ("then_branch", "else_branch")
# The condition may be all that keeps these from running for ever, or from an empty result.
_GUARDED = frozenset("Compress Loop NonMaxSuppression NonZero Range Unique".split())


def taken(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    """Replaces an If of constant condition with the branch that it takes.

    So does every other If with that condition, since its other branch may not even be valid.
    """
    choices = [node for node in all_nodes(graph.nodes) if node.op_type == "If"]
    asked = {node.input[0] for node in choices if node.name in names}
    folded = Folder(graph).values(asked) if asked else {}

    def rewrite(site: Site) -> list[str]:
        condition = folded.get(site.inputs[0], site.constant(site.inputs[0]))
        if condition is None:
            raise NotApplicableError
        taken = "then_branch" if condition.all() else "else_branch"
        return inline(site, site.attribute(taken), {})

    return editor.replace({node.name for node in choices if node.input[0] in asked}, rewrite)


def both(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    def rewrite(site: Site) -> list[str]:
        require(site.node.op_type == "If" and site.opset >= 9)
        require(graph.index.get(site.node.name) not in graph.random)
        # A condition on shapes is there because the other branch cannot take them.
        require(not graph.is_derived(site.inputs[0]))
        require(all(_is_safe(site, graph, site.attribute(side)) for side in _SIDES))
        # Inference names a size after one that the branches read only if both agree on it.
        known = {size for name in reads_of(site.node) for size in site.dimensions(name)} - {"?"}
        sizes = [size for name in site.node.output for size in site.dimensions(name)]
        require(all(isinstance(size, int) or size in known for size in sizes))
        condition = site.op("Reshape", site.inputs[0], site.integers([]))
        results = [inline(site, site.attribute(side), {}) for side in _SIDES]
        return [site.op("Where", condition, *pair) for pair in zip(*results, strict=True)]

    return editor.replace(names, rewrite)


def _is_safe(site: Site, graph: Graph, branch: onnx.GraphProto) -> bool:
    """No value can make it fail: none is an index, a size or an integer divisor."""
    fixed = {name for name in reads_of(site.node) if graph.is_derived(name)}
    for node in all_nodes(branch.node):
        schema = schema_of(graph.model, node)
        if schema is None or not is_standard(node):
            return False
        moving = [
            (position, name)
            for position, name in enumerate(node.input)
            if name and name not in fixed and site.constant(name) is None
        ]
        if node.op_type in ("Shape", "Size") or not (moving or node.op_type in ("If", "Loop")):
            fixed.update(node.output)
        elif node.op_type in _GUARDED:
            return False
        for position, name in moving:
            counts = all("int" in each for each in formal_at(schema.inputs, position).types)
            divides = node.op_type in ("Div", "Mod") and position == 1
            scales = node.op_type in ("Resize", "Upsample", "OneHot") and position > 0
            if counts or scales or (divides and not _is_float(site, name)):
                return False
    return True


def _is_float(site: Site, tensor: str) -> bool:
    name = onnx.TensorProto.DataType.Name(site.element_type(tensor))
    return "FLOAT" in name or name == "DOUBLE"
