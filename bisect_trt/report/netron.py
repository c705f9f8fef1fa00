"""The nodes around each culprit as an ONNX model to look at. It holds no weight, and is not run."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping

import onnx
from onnx import helper

from bisect_trt.core.findings import Finding, Findings, NodeInfo, TensorInfo
from bisect_trt.report import text

PRODUCER = "bisect-trt neighbourhood"


def neighbourhood(findings: Findings) -> onnx.ModelProto | None:
    nodes: dict[str, onnx.NodeProto] = {}
    tensors: dict[str, TensorInfo] = {}
    labels: dict[str, str] = {}
    culprits = {node.name: finding for finding in findings.findings for node in finding.nodes}
    pictures = [finding.picture for finding in findings.findings if finding.picture]
    for picture in pictures:
        errors = {p.tensor: text.error_of(p) for p in picture.points if p.state}
        layers = picture.layers[0].layers if picture.layers else ()
        fused = {name: " + ".join(layer) for layer in layers for name in layer}
        for node in picture.nodes:
            tensors.update((tensor.name, tensor) for tensor in (*node.inputs, *node.outputs))
            nodes[node.name] = _annotated(node, culprits.get(node.name), errors, fused)
            if node.name in culprits and node.outputs:
                result = node.outputs[0].name
                labels[text.printable(result)] = _label(result, errors.get(result))
    if not nodes:
        return None
    made = {name for node in nodes.values() for name in node.output}
    inner = made.intersection(name for node in nodes.values() for name in node.input) - set(labels)
    values = {text.printable(name): _value(tensor) for name, tensor in tensors.items()}
    for name, label in labels.items():
        values[name].name = label
    for names in (names for node in nodes.values() for names in (node.input, node.output)):
        names[:] = [labels.get(name, name) for name in names]
    graph = helper.make_graph(
        list(nodes.values()),
        "neighbourhood",
        [value for name, value in values.items() if name not in made],
        [value for name, value in values.items() if name in made and name not in inner],
        doc_string=text.printable(findings.summary),
        value_info=[value for name, value in values.items() if name in inner],
    )
    opsets = [helper.make_opsetid("", min(max(pictures[0].opset, 1), 1000))]
    return helper.make_model(graph, producer_name=PRODUCER, opset_imports=opsets, ir_version=10)


def _label(tensor: str, error: str | None) -> str:
    """At first Netron shows no node's name, but each output's, from its last slash on."""
    size = f", error {error.replace('/', ' or ')}" if error else ""
    return text.printable(f"{tensor} ← CULPRIT{size}")


def _annotated(
    node: NodeInfo, finding: Finding | None, errors: Mapping[str, str], layers: Mapping[str, str]
) -> onnx.NodeProto:
    notes = {
        "culprit": finding.summary if finding else "",
        "error": ", ".join(errors[t.name] for t in node.outputs if t.name in errors),
        "engine layer": layers.get(node.name, ""),
        "from": text.origin(node),
    }
    notes = {key: text.printable(note) for key, note in notes.items() if note}
    made = helper.make_node(
        text.printable(node.op_type),
        [text.printable(tensor.name) for tensor in node.inputs],
        [text.printable(tensor.name) for tensor in node.outputs],
        name=text.printable(f"CULPRIT {node.name}" if finding else node.name),
        doc_string="\n".join(f"{key}: {note}" for key, note in notes.items()),
    )
    for key, note in notes.items():
        made.metadata_props.add(key=key, value=note)
    for key, written in node.attributes.items():
        attribute = helper.make_attribute(text.printable(key), text.printable(written))
        with contextlib.suppress(ValueError, TypeError, RecursionError):  # It stays text.
            attribute = helper.make_attribute(attribute.name, json.loads(written))
        made.attribute.append(attribute)
    return made


def _value(tensor: TensorInfo) -> onnx.ValueInfoProto:
    types = {helper.tensor_dtype_to_np_dtype(t).name: t for t in helper.get_all_tensor_dtypes()}
    shape = tensor.shape and [
        size if isinstance(size, int) and 0 <= size < 2**63 else text.printable(str(size))
        for size in tensor.shape
    ]
    name = text.printable(tensor.name)
    return helper.make_tensor_value_info(name, types.get(tensor.dtype, 0), shape)
