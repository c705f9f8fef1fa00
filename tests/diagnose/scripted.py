"""An engine in which any node can be replaced by a Python function, and a way to diagnose it."""

import functools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_trt.core.experiment import Span
from bisect_trt.engines.custom import CustomEngine
from tests.simulation.harness import simulate
from tests.support import parse, session_of


class Scripted:
    """Goes node by node, and rounds what FP32 products read as TF32 does.

    `spoil` maps a node's name to a function of its first result. `own` maps an operator to a
    function of its operands that gives all its results. `fused` is as `spoil`, but holds only while
    the node's first input is made in the same build and is no output.
    """

    name = "scripted"

    def __init__(self, spoil=None, own=None, fused=None):
        self.spoil, self.own, self.fused = spoil or {}, own or {}, fused or {}

    def build(self, model):
        weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        opset = model.opset_import[0].version
        inner = {name for node in model.graph.node for name in node.output}
        inner -= {output.name for output in model.graph.output}
        spoil = dict(self.spoil)
        for node in model.graph.node:
            if node.name in self.fused and node.input[0] in inner:
                spoil[node.name] = self.fused[node.name]

        def run(feeds):
            values = {**weights, **feeds}
            for node in model.graph.node:
                operands = [values[name] for name in node.input]
                if node.op_type in ("MatMul", "Gemm") and operands[0].dtype == np.float32:
                    operands[:2] = [tf32(each) for each in operands[:2]]
                compute = self.own.get(node.op_type) or functools.partial(_on_ort, node, opset)
                results = list(compute(*operands))
                if node.name in spoil:
                    results[0] = np.asarray(spoil[node.name](results[0]), results[0].dtype)
                values.update(zip(node.output, results, strict=True))
            return [values[output.name] for output in model.graph.output]

        return run


def tf32(values):
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 2048) / 2048, exponent).astype(np.float32)


def _on_ort(node, opset, *operands):
    names = [f"in{position}" for position in range(len(operands))]
    alone = helper.make_node(node.op_type, names, [f"out{n}" for n in range(len(node.output))])
    alone.attribute.extend(node.attribute)
    types = tuple(helper.np_dtype_to_tensor_dtype(each.dtype) for each in operands)
    session = _session(alone.SerializeToString(), types, opset)
    return session.run(None, dict(zip(names, operands, strict=True)))


@functools.cache
def _session(serialized, types, opset):
    node = onnx.NodeProto.FromString(serialized)
    pairs = zip(node.input, types, strict=True)
    inputs = [helper.make_tensor_value_info(name, element, None) for name, element in pairs]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    graph = helper.make_graph([node], "node", inputs, outputs)
    opsets = [helper.make_opsetid("", opset)]
    return session_of(helper.make_model(graph, opset_imports=opsets, ir_version=10))


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def model_of(text, **weights):
    """A tuple stands for a random weight of that shape, scaled to keep the signal at its size."""
    model = parse(text)
    for seed, (name, value) in enumerate(weights.items(), 1):
        if isinstance(value, tuple):
            value = normal(*value, seed=seed) / np.float32(np.sqrt(value[0]))
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def profile(**bounds):
    """Each input's smallest and largest shape."""
    return ({name: Span((low, high, high)) for name, (low, high) in bounds.items()},)


def diagnosed(model, feeds, engine=None, **problem):
    return simulate(model, feeds, CustomEngine(engine or Scripted()), **problem)


def proven(findings):
    return [node.name for each in findings.findings if each.proven for node in each.nodes]


def states(findings):
    return {check.check: check.state for check in findings.checks}
