"""Copies the nodes of a branch or a function into the place of the node that holds them."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from bisect_trt.graph.index import bodies
from bisect_trt.graph.site import Site


def inline(site: Site, body: onnx.GraphProto, inputs: Mapping[str, str]) -> list[str]:
    """Gives the tensors for the body's outputs. `inputs` are those for its inputs."""
    names = {"": "", **inputs}
    names.update((t.name, site.op("Constant", value=t)) for t in body.initializer)
    for node in body.node:
        reads = (names.get(name, name) for name in node.input)
        results = site.op_with(len(node.output), node.op_type, *reads)
        copy = site.nodes[-1]
        copy.domain = node.domain
        copy.attribute.extend(node.attribute)
        copy.metadata_props.extend(node.metadata_props or site.node.metadata_props)
        copy.output[:] = [old and new for old, new in zip(node.output, results, strict=True)]
        for number, inner in enumerate(bodies(copy)):
            _rename(inner, names, f"{copy.name}/{number}")
        names.update(zip(node.output, copy.output, strict=True))
    return [names.get(value.name, value.name) for value in body.output]


def _rename(body: onnx.GraphProto, outer: Mapping[str, str], prefix: str) -> None:
    """A body's own names must not hide any of the model that it moves into."""
    own = [item.name for item in (*body.input, *body.initializer)]
    own += [name for node in body.node for name in node.output if name]
    names = {**outer, **{name: f"{prefix}/{name}" for name in own}}
    for item in (*body.input, *body.output, *body.initializer, *body.value_info):
        item.name = names.get(item.name, item.name)
    for position, node in enumerate(body.node):
        node.name = f"{prefix}/{node.op_type}_{position}"
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(name, name) for name in tensors]
        for number, inner in enumerate(bodies(node)):
            _rename(inner, names, f"{node.name}/{number}")
