"""Takes operators out of quantisation. Every value is still rounded as the quantiser rounds it."""

from __future__ import annotations

from collections.abc import Collection

import ml_dtypes
import numpy as np
from onnx import TensorProto

from bisect_trt.fix.edit import Editor
from bisect_trt.fix.general._values import cast, constant
from bisect_trt.fix.general.fold import Folder
from bisect_trt.fix.site import Site, require
from bisect_trt.graph.index import Graph, spread
from bisect_trt.graph.types import numpy_type

_FLOAT = TensorProto.FLOAT
_GRIDS = frozenset(map(TensorProto.DataType.Value, "INT4 UINT4 INT8 UINT8 INT16 UINT16".split()))
QUANTISERS = ("QuantizeLinear", "DequantizeLinear")
# The operator, and where its operands, their zero points and their scales are among the inputs.
PRODUCTS = {
    "ConvInteger": ("Conv", (0, 1), (2, 3), ()),
    "MatMulInteger": ("MatMul", (0, 1), (2, 3), ()),
    "QLinearConv": ("Conv", (0, 3), (2, 5), (1, 4)),
    "QLinearMatMul": ("MatMul", (0, 3), (2, 5), (1, 4)),
}


def fold_weights(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    nodes = {graph.index[name] for name in names if name in graph.index}
    sources = {graph.producer.get(name, -1) for name in graph.read_by(nodes)}
    weights = {index for index in sources & graph.derived if _follows_quantiser(graph, index)}
    return Folder(graph).fold(editor, weights) if weights else []


def _follows_quantiser(graph: Graph, index: int) -> bool:
    return not graph.quantizers.isdisjoint(graph.ancestors(graph.writes[index], by_value=True))


def as_arithmetic(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    """The nodes themselves, and the whole of each quantise pair that they touch."""
    nodes = {graph.index[name] for name in names if name in graph.index}
    near = spread(nodes, lambda index: graph.quantizers.intersection(graph.neighbours(index)), 2)
    # A pair is linked by its integers, which an engine may take between no other nodes.
    levels: dict[str, str] = {}

    def rewrite(site: Site) -> str:
        require(site.opset >= 11 and site.node.domain in ("", "ai.onnx", "com.microsoft"))
        steps = dict(zip(QUANTISERS, (_quantise, _dequantise), strict=True))
        require(site.node.op_type in {*steps, *PRODUCTS})
        with site.in_float32():  # FP16 would round to other levels.
            return steps.get(site.node.op_type, _product)(site, levels)

    return editor.replace({*names, *(graph.nodes[index].name for index in near)}, rewrite)


def _quantise(site: Site, levels: dict[str, str]) -> str:
    x, scale = site.inputs[:2]
    require(not site.attribute("precision"))
    steps = site.op("Div", cast(site, x, _FLOAT), _per_axis(site, scale))
    zero = site.optional_input(2)
    return _rounded(site, steps, zero and _per_axis(site, zero), levels)


def _dequantise(site: Site, levels: dict[str, str]) -> str:
    x, scale = site.inputs[:2]
    zero = site.optional_input(2)
    centred = _centred(site, x, zero and _per_axis(site, zero), levels)
    result = site.op("Mul", centred, _per_axis(site, scale))
    element = site.element_type(site.node.output[0])
    return result if element == _FLOAT else site.op("Cast", result, to=element)


def _product(site: Site, levels: dict[str, str]) -> str:
    """On the integers themselves, which a float holds exactly even with ten bits of mantissa."""
    op_type, operands, zeros, scales = PRODUCTS[site.node.op_type]
    rank = site.rank(site.inputs[operands[1]]) if op_type == "Conv" else 2

    def parameter(position: int, trailing: int) -> str:
        name = site.optional_input(position)
        return name and _followed_by(site, name, trailing)

    # A vector holds one value for each row of the left matrix, or for each output channel.
    on_operand, on_result = ((0, rank - 1), (0, rank - 2)) if op_type == "Conv" else ((1, 0),) * 2
    factors = [
        _centred(site, site.inputs[operand], parameter(zero, trailing), levels)
        for operand, zero, trailing in zip(operands, zeros, on_operand, strict=True)
    ]
    if bias := site.optional_input(8):
        factors.append(cast(site, bias, _FLOAT))
    total = site.op(op_type, *factors)
    site.nodes[-1].attribute.extend(site.node.attribute)
    if not scales:
        return site.op("Cast", site.op("Round", total), to=TensorProto.INT32)
    scale = site.op("Mul", *map(parameter, scales, on_result))
    steps = site.op("Mul", total, site.op("Div", scale, parameter(6, 0)))
    return _rounded(site, steps, parameter(7, 0), levels)


def _rounded(site: Site, steps: str, zero: str, levels: dict[str, str]) -> str:
    element = site.element_type(site.node.output[0])
    require(element in _GRIDS)
    limits = ml_dtypes.iinfo(numpy_type(element))
    whole = site.op("Round", steps)
    shifted = site.op("Add", whole, zero) if zero else whole
    level = site.op("Clip", shifted, site.number(limits.min), site.number(limits.max))
    levels[site.node.output[0]] = level
    return site.op("Cast", level, to=element)


def _centred(site: Site, tensor: str, zero: str, levels: dict[str, str]) -> str:
    level = levels.get(tensor) or cast(site, tensor, _FLOAT)
    return site.op("Sub", level, zero) if zero else level


def _per_axis(site: Site, parameter: str) -> str:
    require(not site.attribute("block_size"))
    if site.dimensions(parameter) in ((), (1,)):
        return _followed_by(site, parameter, 0)
    rank = site.rank(site.inputs[0])
    return _followed_by(site, parameter, rank - 1 - site.attribute("axis", 1) % rank)


def _followed_by(site: Site, parameter: str, axes: int) -> str:
    """A scale or zero point as floats. A vector is given that many axes after its own."""
    dims = site.dimensions(parameter)
    shape = [] if dims == (1,) else [-1, *[1] * axes] if len(dims) == 1 else None
    if (value := site.constant(parameter)) is not None:
        floats = value.astype(np.float32)
        return constant(site, floats if shape is None else floats.reshape(shape))
    result = cast(site, parameter, _FLOAT)
    return result if shape is None else site.op("Reshape", result, site.integers(shape))
