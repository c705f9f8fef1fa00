"""Element types and shapes of tensors, inferred afresh since stored ones are often stale."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from bisect_trt.experiment import Shape

LOW_FLOATS = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
PRECISION_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}


def numpy_type(element_type: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def onnx_type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def onnx_type_named(name: str) -> int:
    """Zero for a name that is no type's."""
    return next((t for t in helper.get_all_tensor_dtypes() if numpy_type(t).name == name), 0)


def dimensions(value_type: onnx.TypeProto) -> tuple[int | str, ...] | None:
    """A fixed size is an int and a free one is its name. None if even the rank is unknown."""
    if not value_type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in value_type.tensor_type.shape.dim
    )


def fixed_shape(value_type: onnx.TypeProto) -> Shape | None:
    dims = dimensions(value_type)
    sizes = tuple(size for size in dims or () if isinstance(size, int))
    return sizes if sizes == dims else None


def is_standard(node: onnx.NodeProto) -> bool:
    return onnx.defs.has(node.op_type, "" if node.domain == "ai.onnx" else node.domain)


def opset_of(model: onnx.ModelProto, domain: str = "") -> int:
    names = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
    return next((entry.version for entry in model.opset_import if entry.domain in names), 0)


def schema_of(model: onnx.ModelProto, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
    try:
        domain = "" if node.domain == "ai.onnx" else node.domain
        return onnx.defs.get_schema(node.op_type, opset_of(model, domain), domain)
    except onnx.defs.SchemaError:
        return None


def infer_types(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    input_shapes: Mapping[str, Shape] | None = None,
) -> dict[str, onnx.TypeProto]:
    graph = model.graph
    bare = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    bare.graph.node.extend(nodes)
    bare.graph.initializer.extend(graph.initializer)
    for value in graph.input:
        shape = (input_shapes or {}).get(value.name)
        element = value.type.tensor_type.elem_type
        bare.graph.input.append(
            value if shape is None else helper.make_tensor_value_info(value.name, element, shape)
        )
    # What the model says of a custom operator's results is all that anyone knows.
    custom = {name for node in nodes if not is_standard(node) for name in node.output}
    bare.graph.value_info.extend(v for v in (*graph.value_info, *graph.output) if v.name in custom)
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        bare = onnx.shape_inference.infer_shapes(bare, data_prop=input_shapes is not None)

    types = {
        value.name: value.type
        for value in (*graph.value_info, *graph.output, *bare.graph.input, *bare.graph.value_info)
        if value.type.WhichOneof("value")
    }
    for tensor in graph.initializer:
        types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    for node in nodes:
        for position, name in enumerate(node.output):
            if name and name not in types and (element := _implied(model, node, position, types)):
                types[name] = helper.make_tensor_type_proto(element, None)
    return types


def formal_at(
    formals: Sequence[onnx.defs.OpSchema.FormalParameter], position: int
) -> onnx.defs.OpSchema.FormalParameter:
    return formals[min(position, len(formals) - 1)]


def _implied(
    model: onnx.ModelProto, node: onnx.NodeProto, position: int, types: Mapping[str, onnx.TypeProto]
) -> int:
    """ONNX's inference stops at some operators, and TensorRT takes no output without a type."""
    known = {
        i: types[name].tensor_type.elem_type for i, name in enumerate(node.input) if name in types
    }
    schema = schema_of(model, node)
    if schema is None:
        return known.get(0, 0)
    formal = formal_at(schema.outputs, position)
    if len(formal.types) == 1 and (only := min(formal.types)).startswith("tensor("):
        return TensorProto.DataType.Value(only[len("tensor(") : -1].upper())
    alike = [known[i] for i in known if formal_at(schema.inputs, i).type_str == formal.type_str]
    stated = [attribute.i for attribute in node.attribute if attribute.name in ("to", "dtype")]
    return next(iter(stated + alike), 0) if formal.is_homogeneous else 0
