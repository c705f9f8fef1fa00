"""Element types and shapes of tensors, inferred afresh since stored ones are often stale."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from bisect_trt.core.experiment import Shape
from bisect_trt.graph.quantise_ops import DEQUANTISING

LOW_FLOATS = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
PRECISION_TYPES = {"fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
# Given a model of one node, the element types of its results. Empty for an unknown operator.
ResultTypes = Callable[[bytes], Sequence[int]]
# Its answers hold for any graph, and so also serve those that are made from the user's.
_ANSWERS: dict[bytes, Sequence[int]] = {}


def numpy_type(element_type: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def onnx_type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def onnx_type_named(name: str) -> int:
    """Zero for a name that is no type's."""
    return next((t for t in helper.get_all_tensor_dtypes() if numpy_type(t).name == name), 0)


def onnx_type_in(text: str) -> int:
    """From the form `tensor(float)`. Zero for anything but a tensor."""
    is_tensor = text.startswith("tensor(")
    return TensorProto.DataType.Value(text[len("tensor(") : -1].upper()) if is_tensor else 0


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
    ask: ResultTypes | None = None,
) -> dict[str, onnx.TypeProto]:
    """`ask` tells of operators that ONNX lacks. What nobody can tell of them is guessed."""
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
    # What the model says of a custom operator's results comes first.
    custom = {name for node in nodes if not is_standard(node) for name in node.output}
    bare.graph.value_info.extend(v for v in (*graph.value_info, *graph.output) if v.name in custom)

    while True:
        inferred = bare
        with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
            inferred = onnx.shape_inference.infer_shapes(bare, data_prop=input_shapes is not None)
        stated = (*graph.value_info, *graph.output, *bare.graph.input, *inferred.graph.value_info)
        types = {value.name: value.type for value in stated if value.type.WhichOneof("value")}
        for tensor in graph.initializer:
            types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        learnt = _complete(model, nodes, types, ask)
        if not learnt:
            return types
        bare.graph.value_info.extend(helper.make_value_info(name, types[name]) for name in learnt)


def formal_at(
    formals: Sequence[onnx.defs.OpSchema.FormalParameter], position: int
) -> onnx.defs.OpSchema.FormalParameter:
    return formals[min(position, len(formals) - 1)]


def _complete(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    types: dict[str, onnx.TypeProto],
    ask: ResultTypes | None,
) -> list[str]:
    """ONNX's inference stops at some operators, and TensorRT takes no output without a type.

    Returns the tensors that were told of, from which ONNX's inference can go on.
    """
    readers = defaultdict(list)
    for node in nodes:
        for name in node.input:
            readers[name].append(node)
    learnt: list[str] = []
    for node in nodes:
        missing = {i: name for i, name in enumerate(node.output) if name and name not in types}
        if not missing:
            continue
        known = _input_types(node, types)
        schema = schema_of(model, node)
        told = {} if schema else _told(model, node, known, ask)
        for position, name in missing.items():
            if schema:
                element = _implied(node, schema, position, known)
            elif element := told.get(name, 0):
                learnt.append(name)
            elif node.op_type in DEQUANTISING:
                element = _dequantised(node, known)
            else:
                element = _as_read(model, readers[name], name, types) or known.get(0, 0)
            if element:
                types[name] = helper.make_tensor_type_proto(element, None)
    return learnt


def _dequantised(node: onnx.NodeProto, known: Mapping[int, int]) -> int:
    """The type that one of ModelOpt's operators gives: the one that it states, or its scale's."""
    stated = next((a.i for a in node.attribute if a.name == "output_dtype"), known.get(1, 0))
    return stated if stated in LOW_FLOATS else TensorProto.FLOAT


def _input_types(node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]) -> dict[int, int]:
    return {i: types[n].tensor_type.elem_type for i, n in enumerate(node.input) if n in types}


def _told(
    model: onnx.ModelProto, node: onnx.NodeProto, known: Mapping[int, int], ask: ResultTypes | None
) -> dict[str, int]:
    # ONNX Runtime has few BF16 kernels, so FP16 stands in for that type.
    half = TensorProto.BFLOAT16 if TensorProto.BFLOAT16 in known.values() else TensorProto.FLOAT16
    single = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    alone = single.graph.node.add(op_type=node.op_type, domain=node.domain)
    alone.attribute.extend(node.attribute)
    alone.input.extend(name and f"in{i}" for i, name in enumerate(node.input))
    alone.output.extend(name and f"out{i}" for i, name in enumerate(node.output))
    for i, element in known.items():
        asked = TensorProto.FLOAT16 if element == half else element
        single.graph.input.append(helper.make_tensor_value_info(f"in{i}", asked, None))
    single.graph.output.extend(onnx.ValueInfoProto(name=name) for name in alone.output if name)
    question = single.SerializeToString()
    if ask and question not in _ANSWERS:
        _ANSWERS[question] = ask(question)
    answers = zip(filter(None, node.output), _ANSWERS.get(question, ()), strict=False)
    return {name: half if element == TensorProto.FLOAT16 else element for name, element in answers}


def _as_read(
    model: onnx.ModelProto,
    readers: Sequence[onnx.NodeProto],
    name: str,
    types: Mapping[str, onnx.TypeProto],
) -> int:
    """The type of another input that a reader needs this tensor to match."""
    for reader in readers:
        if (schema := schema_of(model, reader)) and schema.inputs:
            formal = formal_at(schema.inputs, list(reader.input).index(name))
            if alike := _alike(schema, formal, _input_types(reader, types)):
                return alike
    return 0


def _implied(
    node: onnx.NodeProto, schema: onnx.defs.OpSchema, position: int, known: Mapping[int, int]
) -> int:
    formal = formal_at(schema.outputs, position)
    if len(formal.types) == 1 and (only := onnx_type_in(min(formal.types))):
        return only
    stated = [attribute.i for attribute in node.attribute if attribute.name in ("to", "dtype")]
    return stated[0] if stated and formal.is_homogeneous else _alike(schema, formal, known)


def _alike(
    schema: onnx.defs.OpSchema, formal: onnx.defs.OpSchema.FormalParameter, known: Mapping[int, int]
) -> int:
    same = (known[i] for i in known if formal_at(schema.inputs, i).type_str == formal.type_str)
    return next(same, 0) if formal.is_homogeneous else 0
