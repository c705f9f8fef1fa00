"""Takes operators out of quantisation. Every value is still rounded as the quantiser rounds it."""

from __future__ import annotations

from collections.abc import Collection

import ml_dtypes
import numpy as np
from onnx import TensorProto

from bisect_trt.fix.general._values import cast, constant
from bisect_trt.fix.general.fold import Folder
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph, spread
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.types import numpy_type

_FLOAT = TensorProto.FLOAT
_GRIDS = frozenset(map(TensorProto.DataType.Value, "INT4 UINT4 INT8 UINT8 INT16 UINT16".split()))
QUANTISERS = ("QuantizeLinear", "DequantizeLinear")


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
        require(site.node.op_type in QUANTISERS)
        step = _quantise if site.node.op_type == QUANTISERS[0] else _dequantise
        with site.in_float32():  # FP16 would round to other levels.
            return step(site, levels)

    return editor.replace({*names, *(graph.nodes[index].name for index in near)}, rewrite)


def _quantise(site: Site, levels: dict[str, str]) -> str:
    x, scale = site.inputs[:2]
    element = site.element_type(site.node.output[0])
    require(element in _GRIDS and not site.attribute("precision"))
    level = site.op("Round", site.op("Div", cast(site, x, _FLOAT), _per_axis(site, scale)))
    if zero := site.optional_input(2):
        level = site.op("Add", level, _per_axis(site, zero))
    limits = ml_dtypes.iinfo(numpy_type(element))
    level = site.op("Clip", level, site.number(limits.min), site.number(limits.max))
    levels[site.node.output[0]] = level
    return site.op("Cast", level, to=element)


def _dequantise(site: Site, levels: dict[str, str]) -> str:
    x, scale = site.inputs[:2]
    level = levels.get(x) or cast(site, x, _FLOAT)
    if zero := site.optional_input(2):
        level = site.op("Sub", level, _per_axis(site, zero))
    result = site.op("Mul", level, _per_axis(site, scale))
    element = site.element_type(site.node.output[0])
    return result if element == _FLOAT else site.op("Cast", result, to=element)


def _per_axis(site: Site, parameter: str) -> str:
    """A scale or zero point as floats, in a shape that lines it up with its axis."""
    require(not site.attribute("block_size"))
    shape = []
    if site.dimensions(parameter) not in ((), (1,)):
        rank = site.rank(site.inputs[0])
        shape = [-1, *[1] * (rank - 1 - site.attribute("axis", 1) % rank)]
    if (value := site.constant(parameter)) is not None:
        return constant(site, value.astype(np.float32).reshape(shape))
    result = cast(site, parameter, _FLOAT)
    return site.op("Reshape", result, site.integers(shape)) if site.rank(parameter) else result
