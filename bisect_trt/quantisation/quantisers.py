"""Finds a model's quantisers, and the layers that each one serves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import numpy_type
from bisect_trt.quantisation.constants import constant
from bisect_trt.quantisation.grid import Grid

# What quantisation speeds up, if both of the first two inputs are quantised.
LAYERS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"})
# These give some of the values that they read, so a second pair on the same grid adds nothing.
_MOVERS = frozenset(
    """Cast Expand Flatten Gather Identity MaxPool Reshape Slice Split Squeeze Tile Transpose
    Unsqueeze""".split()
)
_POOLS = frozenset({"AveragePool", "GlobalAveragePool"})
# ModelOpt's own operators have their type in their name.
_TYPE_OF_PREFIX = {"TRT_FP8": ml_dtypes.float8_e4m3fn, "TRT_INT4": ml_dtypes.int4}


@dataclass(frozen=True)
class Pair:
    quantise: int | None  # None where a weight is stored as codes.
    dequantise: int
    source: str  # The tensor that is quantised, or those codes.
    result: str


@dataclass(frozen=True, eq=False)
class Quantiser:
    """All the pairs that put the same values on the same grid. They stand or fall together."""

    name: str  # That of its first node.
    pairs: tuple[Pair, ...]
    grid: Grid
    is_weight: bool
    readers: tuple[int, ...]  # The nodes that compute with its values.
    layers: tuple[int, ...]  # Those of them that are layers, with it as an operand.

    @property
    def source(self) -> str:
        return self.pairs[0].source

    @property
    def is_stored(self) -> bool:
        return self.pairs[0].quantise is None

    @property
    def is_bias(self) -> bool:
        """Its scale is the product of its layer's two, so it is never changed or blamed alone."""
        return self.is_weight and self.grid.bits == 32


def find_quantisers(graph: Graph) -> list[Quantiser]:
    """In running order. Pairs inside bodies, and those with a computed scale, are left out."""
    groups: dict[tuple[object, ...], list[Pair]] = defaultdict(list)
    grids: dict[tuple[object, ...], Grid] = {}
    owner: dict[str, tuple[object, ...]] = {}
    for pair, grid in _pairs(graph):
        key: tuple[object, ...] = (pair.source, *grid.signature)
        before = owner.get(_before_moves(graph, pair.source))
        if before and before[1:] == key[1:] and grid.per == "tensor":
            key = before
        if not graph.is_derived(pair.source):
            owner[pair.result] = key
        groups[key].append(pair)
        grids.setdefault(key, grid)

    found = []
    for key, pairs in groups.items():
        first = pairs[0]
        uses = sorted({use for pair in pairs for use in _uses(graph, pair.result)})
        layers = [i for i, place in uses if graph.nodes[i].op_type in LAYERS and place < 2]
        if uses or any(
            pair.result in graph.outputs for pair in pairs
        ):  # Else it only makes a scale.
            name = graph.nodes[first.dequantise if first.quantise is None else first.quantise].name
            readers = tuple(dict.fromkeys(index for index, _ in uses))
            weight = first.quantise is None or _is_plain_constant(graph, first.source)
            found.append(
                Quantiser(name, (*pairs,), grids[key], weight, readers, (*dict.fromkeys(layers),))
            )
    return found


def operands(quantisers: Sequence[Quantiser]) -> dict[int, list[Quantiser]]:
    """The quantisers of each layer."""
    found = defaultdict(list)
    for quantiser in quantisers:
        for layer in quantiser.layers:
            found[layer].append(quantiser)
    return dict(found)


def helps_fusion(graph: Graph, quantiser: Quantiser) -> bool:
    """Whether TensorRT needs it to stay in low precision from one layer to the next.

    That is so before a pooling, and on the skip connection that joins a convolution's result.
    """
    for index in quantiser.readers:
        node = graph.nodes[index]
        makers = {graph.nodes[graph.producer[n]].op_type for n in node.input if n in graph.producer}
        joins = node.op_type == "Add" and makers & {"Conv", "BatchNormalization"}
        if not quantiser.is_weight and (joins or node.op_type in _POOLS):
            return True
    return False


def output_axis(layer: onnx.NodeProto, rank: int) -> int | None:
    """Where the output channels are in a layer's second input."""
    return {
        "Conv": 0,
        "ConvTranspose": 1 if attribute(layer, "group", 1) == 1 else None,
        "Gemm": 0 if attribute(layer, "transB", 0) else 1,
        "MatMul": rank - 1,
    }.get(layer.op_type)


def channel_axis(graph: Graph, quantiser: Quantiser, rank: int) -> int | None:
    """A weight's axis of output channels, the only one on which TensorRT takes several scales."""
    axes = set()
    for index in quantiser.layers:
        node = graph.nodes[index]
        axis, name = output_axis(node, rank), node.input[-1 if node.op_type == "Einsum" else 1]
        while axis is not None and all(name != pair.result for pair in quantiser.pairs):
            maker = graph.nodes[graph.producer[name]] if name in graph.producer else None
            if maker is None or maker.op_type not in ("Cast", "Identity", "Transpose"):
                return None
            if maker.op_type == "Transpose":
                axis = attribute(maker, "perm", range(rank)[::-1])[axis]
            name = maker.input[0]
        axes.add(axis)
    only_layers = len(quantiser.layers) == len(quantiser.readers)
    return axes.pop() if len(axes) == 1 and only_layers and rank > 1 else None


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    given = (onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(given, default)


def _is(node: onnx.NodeProto, kind: str) -> bool:
    return node.op_type in (kind, *(prefix + kind for prefix in _TYPE_OF_PREFIX))


def _pairs(graph: Graph) -> Iterator[tuple[Pair, Grid]]:
    for index, node in enumerate(graph.nodes):
        if not _is(node, "DequantizeLinear") or (grid := _grid(graph, node)) is None:
            continue
        codes = node.input[0]
        while codes in graph.producer and _keeps_codes(graph.nodes[graph.producer[codes]]):
            codes = graph.nodes[graph.producer[codes]].input[0]
        maker = graph.producer.get(codes)
        if maker is not None and _is(graph.nodes[maker], "QuantizeLinear"):
            source = graph.nodes[maker].input[0]
            values = constant(graph, source)
            if _only_restored(graph, maker) and (values is None or grid.fits(values.shape)):
                yield Pair(maker, index, source, node.output[0]), grid
        elif (values := constant(graph, codes)) is not None and grid.fits(values.shape):
            yield Pair(None, index, codes, node.output[0]), grid


def _is_plain_constant(graph: Graph, name: str) -> bool:
    """What comes from a shape or from another quantiser is computed, as an activation is."""
    plain = graph.is_derived(name) and graph.quantizers.isdisjoint(graph.ancestors([name]))
    return plain and constant(graph, name) is not None


def _keeps_codes(node: onnx.NodeProto) -> bool:
    return node.op_type in ("Cast", "Identity")


def _only_restored(graph: Graph, index: int) -> bool:
    """Whether the codes go nowhere but back to float, by the scale that made them."""
    made = _parameters(graph, graph.nodes[index])
    pending = [index]
    while made and pending:
        if set(graph.writes[pending[-1]]) & set(graph.outputs):
            return False
        for reader in graph.readers(pending.pop()):
            node = graph.nodes[reader]
            if _keeps_codes(node):
                pending.append(reader)
                continue
            undone = _parameters(graph, node) if _is(node, "DequantizeLinear") else None
            if not undone or not all(map(np.array_equal, made, undone)):
                return False
    return bool(made)


def _parameters(graph: Graph, node: onnx.NodeProto) -> tuple[np.ndarray, np.ndarray] | None:
    scale = constant(graph, node.input[1]) if len(node.input) > 1 else None
    zero = constant(graph, node.input[2]) if any(node.input[2:]) else np.zeros(1)
    if scale is None or zero is None or zero.size not in (1, scale.size):
        return None
    zero = zero.reshape(scale.shape if zero.size > 1 else ()).astype(np.float32)
    return scale.astype(np.float32), np.broadcast_to(zero, scale.shape)


def _grid(graph: Graph, node: onnx.NodeProto) -> Grid | None:
    named = _TYPE_OF_PREFIX.get(node.op_type.removesuffix("DequantizeLinear"))
    element = max(map(graph.element_type, node.input[2:3]), default=0)
    element = element or graph.element_type(node.input[0])
    parameters = _parameters(graph, node)
    if parameters is None or not (named or element):
        return None
    dtype = np.dtype(named) if named else numpy_type(element)
    return Grid(dtype, *parameters, attribute(node, "axis", 1), attribute(node, "block_size", 0))


def _before_moves(graph: Graph, name: str) -> str:
    while name in graph.producer and graph.nodes[graph.producer[name]].op_type in _MOVERS:
        name = graph.nodes[graph.producer[name]].input[0]
    return name


def _uses(graph: Graph, name: str) -> Iterator[tuple[int, int]]:
    """Each node that computes with a tensor's values, and the input at which it reads them."""
    for index in graph.consumers.get(name, ()):
        node = graph.nodes[index]
        places = [place for place, read in enumerate(node.input) if read == name] or [-1]
        if _is(node, "DequantizeLinear") or node.op_type in ("Shape", "Size"):
            continue
        looks_up = graph.is_derived(name) and index not in graph.derived
        if node.op_type in _MOVERS and places == [0] and not looks_up:
            onward = [use for moved in graph.writes[index] for use in _uses(graph, moved)]
            yield from onward or [(index, 0)]
        elif not _is(node, "QuantizeLinear"):
            yield from ((index, place) for place in places)
        elif places == [0]:
            yield index, 0
