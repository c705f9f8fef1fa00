"""Makes the bodies of an If, Loop or Scan round as the nodes outside do, by adding nodes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_trt.graph.index import all_nodes, bodies, reads_of
from bisect_trt.graph.types import onnx_type
from bisect_trt.numerics import noise

_OPERANDS, _RESULTS, _SHIFT = (f"rounding/{name}" for name in ("operands", "results", "shift"))


def settings(operand_bits: int, result_bits: int, run: int) -> dict[str, np.ndarray]:
    """What a rounding node reads besides the original's inputs. Each run rounds on its own grid."""
    splits = (2.0 ** (23 - bits) + 1 for bits in (operand_bits, result_bits))
    values = (*splits, 2.0 ** -((run - 1) * 0.618 % 1))
    names = (_OPERANDS, _RESULTS, _SHIFT)
    return {name: np.array(value, np.float32) for name, value in zip(names, values, strict=True)}


def with_rounding(
    node: onnx.NodeProto, values: Mapping[str, object], model: onnx.ModelProto
) -> onnx.NodeProto:
    inputs = [
        helper.make_tensor_value_info(name, onnx_type(value.dtype), value.shape)
        for name in reads_of(node)
        if isinstance(value := values[name], np.ndarray)
    ]
    alone = helper.make_model(
        helper.make_graph([node], "node", inputs, []), opset_imports=model.opset_import
    )
    typed = onnx.shape_inference.infer_shapes(alone).graph.node[0]
    inner = [body for each in all_nodes([typed]) for body in bodies(each)]
    described = [*inputs, *(v for g in inner for v in (*g.input, *g.value_info, *g.output))]
    types = {value.name: value.type.tensor_type.elem_type for value in described}
    types.update((tensor.name, tensor.data_type) for body in inner for tensor in body.initializer)
    floats = {name for name, element in types.items() if element == onnx.TensorProto.FLOAT}
    rounding = onnx.NodeProto.FromString(node.SerializeToString())
    for number, body in enumerate(reversed([g for n in all_nodes([rounding]) for g in bodies(n)])):
        _round_in(body, floats, f"rounding/{number}")
    return rounding


def _round_in(body: onnx.GraphProto, floats: set[str], prefix: str) -> None:
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: onnx.TensorProto) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{prefix}/{len(nodes)}"]))
        nodes[-1].attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        return nodes[-1].output[0]

    def nearest(name: str, split: str) -> str:
        large = add("Mul", name, split)  # Veltkamp's split.
        return add("Sub", large, add("Sub", large, name))

    def rounded(name: str, split: str) -> str:
        """A value that fits stays, and so does one that is too large to split."""
        moves = add("Greater", add("Abs", add("Sub", nearest(name, split), name)), zero)
        return add(
            "Where", moves, add("Div", nearest(add("Mul", name, _SHIFT), split), _SHIFT), name
        )

    zero = add("Constant", value=numpy_helper.from_array(np.zeros((), np.float32)))
    for node in [onnx.NodeProto.FromString(each.SerializeToString()) for each in body.node]:
        if node.op_type in noise.PRODUCTS or node.op_type in noise.HOLD_PRODUCTS:
            node.input[:] = [rounded(n, _OPERANDS) if n in floats else n for n in node.input]
        nodes.append(node)
        if node.op_type not in noise.EXACT_OPS and not any(bodies(node)):
            plain = node.op_type in noise.ORDINARY_OPS or node.op_type in noise.PRODUCTS
            for position, name in enumerate(list(node.output)):
                if name in floats:
                    node.output[position] = f"{prefix}/{name}"
                    rounded(node.output[position], _RESULTS if plain else _OPERANDS)
                    nodes[-1].output[0] = name
    body.ClearField("node")
    body.node.extend(nodes)
