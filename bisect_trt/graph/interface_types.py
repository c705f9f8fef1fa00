"""Gives a model's inputs and outputs other types, by Casts, as trtexec's I/O formats do."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import TensorProto, helper

from bisect_trt.graph.rename import rename_tensors
from bisect_trt.graph.types import numpy_type

_FLOATS = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
_INTEGERS = {"int32": TensorProto.INT32, "int64": TensorProto.INT64}
_ELEMENTS = {**_FLOATS, **_INTEGERS, "int8": TensorProto.INT8, "uint8": TensorProto.UINT8}
_ELEMENTS |= {"bool": TensorProto.BOOL, "fp8": TensorProto.FLOAT8E4M3FN}


def type_name(element: int) -> str:
    """As trtexec has it. It takes a float64 tensor as FP32."""
    return next((name for name, each in _ELEMENTS.items() if each == element), "fp32")


def changed_types(model: onnx.ModelProto, formats: str, *, inputs: bool) -> dict[str, str] | None:
    """The tensors that get another type. None unless a Cast can do it all: no layout, no scale.

    Raises ValueError if there is neither one format nor one for each tensor.
    """
    graph, entries = model.graph, formats.split(",")
    weights = {tensor.name for tensor in graph.initializer}
    values = [v for v in graph.input if v.name not in weights] if inputs else list(graph.output)
    given = weights.union(value.name for value in graph.input)
    passed_on = given.intersection(value.name for value in graph.output)
    changed = {}
    for value, entry in zip(values, entries if entries[1:] else entries * len(values), strict=True):
        name, _, layout = entry.rpartition(":")
        own = value.type.tensor_type.elem_type
        pair = {own, _ELEMENTS.get(name) if name else own}
        castable = any(pair <= set(kind.values()) for kind in (_FLOATS, _INTEGERS))
        if layout != "chw" or (len(pair) > 1 and (not castable or value.name in passed_on)):
            return None
        if len(pair) > 1:
            changed[value.name] = name
    return changed


def retype_interface(model: onnx.ModelProto, types: Mapping[str, str]) -> None:
    """The interface keeps its names, and the file's nodes their places."""
    graph = model.graph
    ends = [(v, v in graph.input) for v in (*graph.input, *graph.output) if v.name in types]
    inner = {v.name: f"{v.name}/as_{numpy_type(v.type.tensor_type.elem_type)}" for v, _ in ends}
    names = [value.name for value, _ in ends]
    rename_tensors(model, lambda name: inner.get(name, name))
    for (value, is_input), name in zip(ends, names, strict=True):
        own, new = value.type.tensor_type.elem_type, _ELEMENTS[types[name]]
        source, target, to = (name, inner[name], own) if is_input else (inner[name], name, new)
        graph.node.append(helper.make_node("Cast", [source], [target], f"{name}/format", to=to))
        value.name, value.type.tensor_type.elem_type = name, new
