"""Finds the mask behind its copies. PyTorch reads with a mask, and writes with an expanded copy."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import onnx

from bisect_trt.fix.general.rows.step import LONGEST_LIST
from bisect_trt.graph.index import Graph

_BOOL = onnx.TensorProto.BOOL


def copies_behind(graph: Graph, mask: str) -> list[str]:
    """The mask, the tensor of which it is a copy, and so on to the first."""
    chain = [mask]
    while chain[-1] in graph.producer:
        node = graph.nodes[graph.producer[chain[-1]]]
        if node.op_type == "Cast":
            if _BOOL not in (graph.element_type(node.input[0]), graph.element_type(chain[-1])):
                break
        elif node.op_type not in ("Expand", "Identity", "Unsqueeze"):
            break
        chain.append(node.input[0])
    return chain


def first_alike(graph: Graph, tensors: Iterable[str]) -> dict[str, str]:
    """For these and what they follow from, the first tensor that is computed in the same way."""
    first: dict[Hashable, str] = {}
    found: dict[str, str] = {}
    for name, weight in graph.initializers.items():
        if weight.ByteSize() <= 8 * LONGEST_LIST:
            unnamed = onnx.TensorProto()
            unnamed.CopyFrom(weight)
            unnamed.ClearField("name")
            found[name] = first.setdefault(unnamed.SerializeToString(), name)
    for index in sorted(graph.ancestors(tensors) - graph.random):
        node = graph.nodes[index]
        settings = tuple(each.SerializeToString() for each in node.attribute)
        reads = tuple(found.get(name, name) for name in node.input)
        for position, name in enumerate(node.output):
            form = node.domain, node.op_type, settings, reads, position, len(node.output)
            if name:
                found[name] = first.setdefault(form, name)
    return found
