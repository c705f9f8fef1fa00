"""Copies into an empty model only the fields that say what it computes, under new names.

A field that is not listed here is left behind, so one that ONNX gains later is too.
"""

from __future__ import annotations

from typing import Any

import onnx
from onnx import AttributeProto, numpy_helper

from bisect_trt.graph.index import all_nodes
from bisect_trt.graph.types import is_standard

_COPIED = {
    "ModelProto": "ir_version opset_import graph",
    "OperatorSetIdProto": "domain version",
    "GraphProto": "node initializer sparse_initializer input output value_info",
    "NodeProto": "input output name op_type domain attribute",
    "AttributeProto": "name type",
    "SparseTensorProto": "values indices dims",
    "ValueInfoProto": "name type",
    "TypeProto": "tensor_type sequence_type map_type optional_type sparse_tensor_type",
    "Tensor": "elem_type shape",
    "SparseTensor": "elem_type shape",
    "Sequence": "elem_type",
    "Optional": "elem_type",
    "Map": "key_type value_type",
    "TensorShapeProto": "dim",
    "Dimension": "dim_value dim_param",
}
VALUE_FIELD = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.TYPE_PROTOS: "type_protos",
}


def bare(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Also returns each tensor's new name. Names that were equal stay so, as a fault may need."""
    copier, copy = _Copier(), onnx.ModelProto()
    for value in model.graph.input:
        copier.tensor_name(value.name)
    copier.copy(model, copy)
    drop_unused_opsets(copy)
    return copy, copier.tensors


def drop_unused_opsets(model: onnx.ModelProto) -> None:
    used = {node.domain for node in all_nodes(model.graph.node)} | {"", "ai.onnx"}
    kept = [entry for entry in model.opset_import if entry.domain in used]
    model.ClearField("opset_import")
    model.opset_import.extend(kept)


class _Copier:
    def __init__(self) -> None:
        self.tensors: dict[str, str] = {}
        self._nodes: dict[str, str] = {}
        self._dimensions: dict[str, str] = {}

    def tensor_name(self, name: str) -> str:
        return name and self.tensors.setdefault(name, f"t{len(self.tensors)}")

    def copy(self, source: Any, target: Any) -> None:
        kind = source.DESCRIPTOR.name
        if kind == "TensorProto":  # Its values alone, whatever its other fields of data hold.
            values = numpy_helper.to_array(source)
            target.CopyFrom(numpy_helper.from_array(values, self.tensor_name(source.name)))
            return
        wanted = _COPIED[kind].split()
        if kind == "AttributeProto":
            wanted.append(VALUE_FIELD.get(source.type, ""))
        if kind == "GraphProto":
            target.name = "graph"
        for field, value in source.ListFields():
            if field.name not in wanted:
                continue
            place = getattr(target, field.name)
            if hasattr(place, "add"):
                for each in value:
                    self.copy(each, place.add())
            elif field.message_type:
                place.SetInParent()
                self.copy(value, place)
            elif hasattr(place, "extend"):
                place.extend(self._renamed(source, field.name, each) for each in value)
            else:
                setattr(target, field.name, self._renamed(source, field.name, value))

    def _renamed(self, owner: Any, field: str, value: Any) -> Any:
        if field == "dim_param":
            return value and self._dimensions.setdefault(value, f"d{len(self._dimensions)}")
        if field == "name" and isinstance(owner, onnx.NodeProto):
            stem = owner.op_type if is_standard(owner) else "node"
            return value and self._nodes.setdefault(value, f"{stem}_{len(self._nodes)}")
        if field in ("input", "output") or isinstance(owner, onnx.ValueInfoProto):
            return self.tensor_name(value)
        return value
