"""Runs a plan node by node on ONNX Runtime. Floats are held as FP32, rounded to the plan's type."""

import functools

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ._enums import FLOATS, HELD_AS
from ._release import SINCE_10

_FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INT32 = np.iinfo(np.int32)


def evaluate(model, plan, feeds):
    """Every tensor of the graph. `feeds` are in the types of the engine's inputs."""
    graph = model.graph
    opsets = tuple((opset.domain, opset.version) for opset in model.opset_import)
    values = {tensor.name: _weight(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
    declared = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for tensor in plan["inputs"]:
        declared[tensor["name"]] = tensor["onnx_type"]
        values[tensor["name"]] = _as(feeds[tensor["name"]], tensor["onnx_type"])
    for node, step in zip(graph.node, plan["steps"], strict=True):
        names = list(filter(None, node.output))
        declared.update(zip(names, step["onnx_types"], strict=True))
        if inner := [name for name in _read_in_bodies(node) if name in values]:
            reads = filter(None, (*node.input, *inner))  # A body computes in the model's types.
            given = {name: _as(values[name], declared[name]) for name in reads}
        else:
            tf32 = plan["tf32"] and node.op_type in _PRODUCTS
            own = "FLOAT" if plan["strongly_typed"] else step["precision"]
            given = {name: _rounded(values[name], own) for name in node.input if name}
            given |= {name: _tf32(given[name]) for name in node.input[: 2 * tf32]}
        results = _run(node, given, opsets)
        for name, value, dtype in zip(names, results, step["outputs"], strict=True):
            if value.dtype.name in _FLOAT_NAMES:
                value = _rounded(value.astype(np.float32) * np.float32(step["scale"]), dtype)
            elif node.op_type == "Constant":
                value = _weight(value)
            elif value.dtype == np.int64 and not SINCE_10:
                value = value.astype(np.int32).astype(np.int64)
            values[name] = value
    return values


def _as(value, onnx_type):
    return value.astype(helper.tensor_dtype_to_np_dtype(onnx_type)) if onnx_type else value


def _weight(value):
    if value.dtype == np.int64 and not SINCE_10:
        return np.asarray(value.clip(_INT32.min, _INT32.max))
    return value


def _rounded(value, dtype):
    if value.dtype.name not in _FLOAT_NAMES:
        return value
    with np.errstate(over="ignore"):
        return np.asarray(value, HELD_AS[dtype if dtype in FLOATS else "FLOAT"]).astype(np.float32)


def _tf32(value):
    if value.dtype != np.float32:
        return value
    bits = (value.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    return np.where(np.isfinite(value), bits.view(np.float32), value)


def _read_in_bodies(node):
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (output.name for output in body.output)
        for inner in body.node:
            yield from (*inner.input, *_read_in_bodies(inner))


def _run(node, given, opsets):
    if node.op_type == "Cast":
        with np.errstate(all="ignore"):
            to = helper.get_node_attr_value(node, "to")
            return [_as(given[node.input[0]], to)]
    types = tuple((name, helper.np_dtype_to_tensor_dtype(v.dtype)) for name, v in given.items())
    try:
        results = _kernel(node.SerializeToString(), types, opsets, True).run(None, given)
        if node.op_type != "QuantizeLinear" or results[0].dtype == given[node.input[-1]].dtype:
            return results
    except Exception:  # ONNX Runtime lacks some kernels, and Python's side of it some types.
        pass
    results = _kernel(node.SerializeToString(), types, opsets, False).run(None, given)
    return [np.asarray(value) for value in results if value is not None]


@functools.lru_cache(512)
def _kernel(serialized, types, opsets, on_ort):
    node = onnx.NodeProto.FromString(serialized)
    inputs = [helper.make_tensor_value_info(name, element, None) for name, element in types]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([node], "node", inputs, outputs),
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets],
        ir_version=10,
    )
    if not on_ort:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(model)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
