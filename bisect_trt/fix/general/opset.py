"""Converts the model to an opset in which a refused node takes another form."""

from __future__ import annotations

from collections.abc import Collection

import onnx
import onnx.version_converter

from bisect_trt.fix.general.function_body import body_opsets
from bisect_trt.fix.general.quantised import QUANTISERS
from bisect_trt.fix.rewrites import registry
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.types import opset_of

# ONNX writes most function bodies for 18. TensorRT 8.5 reads up to 17.
_TARGETS = (18, 17)
_FOR_EVERY_REWRITE = 13


def convert(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    model, now = editor.model, opset_of(graph.model)
    nodes = [node for node in all_nodes(model.graph.node) if node.name in names and not node.domain]
    for target in _TARGETS:
        helped = [node.name for node in nodes if _gains(node.op_type, now, target)]
        if helped and (converted := _converted(model, target)):
            model.CopyFrom(converted)
            return helped
    return []


def _gains(op_type: str, now: int, target: int) -> bool:
    """Most new versions of an operator only add types, which changes nothing for this node."""
    if not onnx.defs.has(op_type, now) or not onnx.defs.has(op_type, target):
        return False
    old, new = (onnx.defs.get_schema(op_type, version) for version in (now, target))
    rewritten = (*QUANTISERS, *(o for r in registry().values() for o in r.OP_TYPES))
    if now < _FOR_EVERY_REWRITE and op_type in rewritten:
        return True
    if now < min(body_opsets(new), default=0) <= target:
        return True
    return len(old.inputs) != len(new.inputs) or new.deprecated > old.deprecated


def _converted(model: onnx.ModelProto, target: int) -> onnx.ModelProto | None:
    """The converter forgets metadata and adds annotations, so only its nodes are kept."""
    try:
        converted = onnx.version_converter.convert_version(model, target)
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError):
        return None
    except onnx.shape_inference.InferenceError:
        return None
    result = onnx.ModelProto()
    result.CopyFrom(model)
    metadata = {node.name: node.metadata_props for node in all_nodes(model.graph.node)}
    for node in all_nodes(converted.graph.node):
        if node.name and not node.metadata_props:
            node.metadata_props.extend(metadata.get(node.name, ()))
    held = {tensor.name for tensor in model.graph.initializer}
    result.graph.initializer.extend(t for t in converted.graph.initializer if t.name not in held)
    result.graph.ClearField("node")
    result.graph.node.extend(converted.graph.node)
    for entry in result.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = target
    return result
