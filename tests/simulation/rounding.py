"""ONNX Runtime made to round as tensor cores do, and a way to plant a fault in a model."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from bisect_trt.graph.index import all_nodes, bodies


class RoundingEngine:
    """A Python candidate whose matrix products read 10 bits. `faults` are as for `plant`."""

    name = "rounding"

    def __init__(self, faults=None):
        self.faults = faults or {}

    def build(self, model):
        model = plant(model, self.faults)
        inner = [body for node in all_nodes(model.graph.node) for body in bodies(node)]
        for graph in [*reversed(inner), model.graph]:
            _replace_nodes(graph, _with_short_operands)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def plant(model, faults):
    """A copy in which each node named in `faults` gives its result times a factor, plus a shift.

    Each of the two is a number, an array, or the name of an FP32 input.
    """
    model = onnx.ModelProto.FromString(model.SerializeToString())

    def spoil(node):
        if node.name not in faults:
            return [node]
        result, node.output[0] = node.output[0], f"{node.output[0]}/right"
        nodes, value = [node], node.output[0]
        for op_type, number in zip(("Mul", "Add"), faults[node.name], strict=True):
            nodes += _number(name := f"{result}/planted{op_type}", number, like=value)
            nodes.append(helper.make_node(op_type, [value, name], [value := f"{name}/done"]))
        nodes[-1].output[0] = result
        return nodes

    _replace_nodes(model.graph, spoil)
    return model


def _with_short_operands(node):
    """Adding a multiple of a number, and taking it off again, drops the number's last 13 bits."""
    nodes = []
    lowered = any(name.endswith("float16") for name in (*node.input, *node.output))
    for slot in (0, 1) if node.op_type in ("MatMul", "Gemm", "Conv") and not lowered else ():
        value, name = node.input[slot], f"{node.output[0]}/operand{slot}"
        nodes += [
            helper.make_node("Constant", [], [f"{name}/k"], value_float=8192.0),
            helper.make_node("Mul", [value, f"{name}/k"], [f"{name}/large"]),
            helper.make_node("Add", [value, f"{name}/large"], [f"{name}/sum"]),
            helper.make_node("Sub", [f"{name}/sum", f"{name}/large"], [name]),
        ]
        node.input[slot] = name
    return [*nodes, node]


def _number(name, value, like):
    if isinstance(value, str):
        return [helper.make_node("CastLike", [value, like], [name])]
    constant = numpy_helper.from_array(np.asarray(value, np.float32))
    return [
        helper.make_node("Constant", [], [f"{name}/wide"], value=constant),
        helper.make_node("CastLike", [f"{name}/wide", like], [name]),
    ]


def _replace_nodes(graph, replacement):
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]
    graph.ClearField("node")
    graph.node.extend(new for node in copies for new in replacement(node))
