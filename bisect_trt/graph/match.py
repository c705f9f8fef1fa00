"""Pairs the tensors of two exports of one network by how they are computed, not by name."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import onnx

from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import read_tensor

_SAMPLED_ELEMENTS = 256


@dataclass(frozen=True)
class GraphDifference:
    twins: dict[str, str]  # Each tensor of the sibling that the model has too, to the model's name.
    extra_outputs: tuple[str, ...]  # Only the model has these outputs.
    missing_outputs: tuple[str, ...]  # Only the sibling has these, by its names.
    own_nodes: frozenset[int]  # Nodes of the model with no twin.


def difference(model: Graph, sibling: Graph) -> GraphDifference:
    for by_value in (True, False):  # The second suits a sibling with other weights.
        ours, theirs = (
            _fingerprints(model, by_value=by_value),
            _fingerprints(sibling, by_value=by_value),
        )
        by_print = {fingerprint: name for name, fingerprint in ours.items()}
        twins = {
            name: name if ours.get(name) == fingerprint else by_print[fingerprint]
            for name, fingerprint in theirs.items()
            if fingerprint in by_print
        }
        if sum(name in twins for name in sibling.producer) > len(sibling.producer) // 2:
            break
    our_outputs = {ours[name] for name in model.outputs}
    their_outputs = {theirs[name] for name in sibling.outputs}
    shared = set(theirs.values())
    return GraphDifference(
        twins,
        tuple(name for name in model.outputs if ours[name] not in their_outputs),
        tuple(name for name in sibling.outputs if theirs[name] not in our_outputs),
        frozenset(i for i, names in enumerate(model.writes) if ours[names[0]] not in shared),
    )


def _fingerprints(graph: Graph, *, by_value: bool) -> dict[str, bytes]:
    def digest(*parts: object) -> bytes:
        return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()

    def of_weight(tensor: onnx.TensorProto) -> bytes:
        flat = read_tensor(tensor, graph.weights_folder).reshape(-1)
        sample = flat[:_SAMPLED_ELEMENTS].tolist() if by_value or flat.dtype.kind in "iu" else None
        return digest(tensor.data_type, list(tensor.dims), sample)

    prints = {name: digest("input", position) for position, name in enumerate(graph.inputs)}
    prints.update((name, of_weight(tensor)) for name, tensor in graph.initializers.items())
    for index, node in enumerate(graph.nodes):
        if index in graph.literals and node.attribute[0].HasField("t"):
            prints[node.output[0]] = of_weight(node.attribute[0].t)
            continue
        attributes = sorted(
            # A body is full of names, so only its operators count.
            (a.name, repr([inner.op_type for inner in a.g.node]) if a.HasField("g") else str(a))
            for a in node.attribute
        )
        inputs = [prints.get(name) for name in (*node.input, *graph.reads[index])]
        recipe = digest(node.op_type, attributes, inputs)
        prints.update((name, digest(recipe, i)) for i, name in enumerate(node.output) if name)
    return prints
