"""Finds, by the graph alone, the nodes that 16 bits would break on an input that no sample shows.

Each rule starts at a value that the type cannot hold: an epsilon, a mask's fill, or a whole number.
It follows that value through plain arithmetic, up to and including the node that uses it up, like
the Div after an epsilon or the Softmax after a mask. A Cast anywhere on that path would lose it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from bisect_trt.conversion.kept import Kept, Reason, in_float32
from bisect_trt.graph.index import Graph, spread
from bisect_trt.graph.types import LOW_FLOATS
from bisect_trt.graph.weights import read_tensor
from bisect_trt.numerics import noise
from bisect_trt.numerics.evaluation import Fact
from bisect_trt.numerics.rounding import convert
from bisect_trt.thresholds import MASK_MAGNITUDE

_FLOATS = LOW_FLOATS | {TensorProto.FLOAT, TensorProto.DOUBLE}
_WIDE_NUMBERS = frozenset(
    getattr(TensorProto, name) for name in "INT16 INT32 INT64 UINT16 UINT32 UINT64".split()
)
_MOVERS = noise.EXACT_OPS | {"Cast", "CastLike", "ScatterElements", "ScatterND"}
_ADDERS = frozenset("Add CumSum ReduceMean ReduceSum Sub Sum".split())
_SCALERS = frozenset("Ceil Div Floor Mod Mul Pow Reciprocal Round Sqrt".split())
_ARITHMETIC = _MOVERS | _ADDERS | _SCALERS
BOUNDS = frozenset("Clip Max Min".split())
_KEEP_THE_SIZE = (_MOVERS - BOUNDS) | {"Mul"}  # A tiny value is still one after these.
_NORMS = frozenset("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceSum ReduceSumSquare".split())
# An error in the last digit of what these read can be the whole of their result.
_NEED_EVERY_DIGIT = frozenset("Ceil Cos Floor Mod Round Sin Tan".split())
# These square or exponentiate inside, where the reference cannot see the range.
_WIDE_INSIDE = frozenset(
    "GlobalLpPool LpNormalization MeanVarianceNormalization ReduceL2 ReduceLogSumExp".split()
)
# Their epsilon has the type of their input. The other normalisations compute in FP32 inside.
_NARROW_EPSILON = frozenset({"BatchNormalization", "InstanceNormalization"})
_MOST_COORDINATES = 4  # A product with more terms is a layer of the network, and not a position.
_FIRST_LOOK = 64  # So many elements tell a trained weight from a constant.
_uniform: WeakKeyDictionary[Graph, Mapping[str, float]] = WeakKeyDictionary()


def guarded(graph: Graph, dtype: np.dtype, facts: Mapping[str, Fact]) -> Kept:
    """`facts` are used only for the sizes of products."""
    constants = _uniform_constants(graph)
    found = {
        Reason.GUARD: _guards(graph, constants, dtype),
        Reason.MASK: _masks(graph, constants),
        Reason.POSITION: _whole_numbers(graph) | _angles(graph, facts),
    }
    if ml_dtypes.finfo(dtype).maxexp < np.finfo(np.float32).maxexp:
        found[Reason.RANGE] = {i for i, n in enumerate(graph.nodes) if n.op_type in _WIDE_INSIDE}
    kept = Kept()
    for reason, nodes in found.items():
        kept |= in_float32((graph.nodes[index].name for index in sorted(nodes)), reason)
    return kept


def masked_tensors(graph: Graph) -> set[str]:
    """Those that may hold a mask's fill, which lies near the end of the range on purpose."""
    nodes = _masks(graph, _uniform_constants(graph))
    return set(graph.written_by(i for i in nodes if graph.nodes[i].op_type in _ARITHMETIC))


def _guards(graph: Graph, constants: Mapping[str, float], dtype: np.dtype) -> set[int]:
    """Tiny constants, and bounds such as 1 - 1e-7 that round to the number which they avoid."""
    smallest = float(ml_dtypes.finfo(dtype).smallest_normal)

    def is_lost(value: float) -> bool:
        return 0 < value < smallest or (value != 1 and _rounded(value, dtype) == 1)

    lost = {name for name, value in constants.items() if is_lost(value)}
    nodes: set[int] = set()
    for index, node in enumerate(graph.nodes):
        read = _floats_read(graph, index)
        stated = {attribute.name: abs(attribute.f) for attribute in node.attribute}
        if not lost.isdisjoint(read):
            nodes.add(index)
            of_constants = all(name in lost or name in constants for name in read)
            if node.op_type in _KEEP_THE_SIZE or of_constants:
                lost.update(_floats_made(graph, index))
        elif node.op_type == "Clip" and any(map(is_lost, stated.values())):  # Before opset 11.
            nodes.add(index)
        elif node.op_type in _NARROW_EPSILON and (epsilon := stated.get("epsilon")):
            if not _rounded(epsilon, dtype):
                nodes.add(index)

    # An epsilon that was added to a weight has done its work once the weight is folded.
    folded = spread(nodes & graph.derived, lambda i: graph.derived.intersection(_users(graph, i)))
    applying = [i for i in nodes - folded if graph.nodes[i].op_type in _ADDERS | BOUNDS | {"Where"}]
    nodes |= _followed(graph, graph.written_by(applying), mixing=())
    return folded | _with_norms_before(graph, nodes - folded)


def _with_norms_before(graph: Graph, guards: Collection[int]) -> set[int]:
    """What an epsilon guards is as small as the epsilon, and its squares are smaller still."""

    squares, others = _sums_of_squares(graph), _NORMS | {"Cast", "Sqrt", "Unsqueeze"}

    def sources(index: int) -> Iterator[int]:
        for source in _float_sources(graph, index):
            if source in squares or graph.nodes[source].op_type in others:
                yield source

    return spread(guards, sources)


def _sums_of_squares(graph: Graph) -> set[int]:
    """Squares, and what only moves them or adds them up, as a filter bank does with a spectrum."""
    adding, nodes = _MOVERS | _ADDERS | noise.PRODUCTS.keys(), set()
    for index, node in enumerate(graph.nodes):
        data = [name for name in _floats_read(graph, index) if not graph.is_derived(name)]
        is_square = node.op_type == "Mul" and len(graph.reads[index]) == 1
        of_squares = data and all(graph.producer.get(name) in nodes for name in data)
        if is_square or node.op_type == "Pow" or (of_squares and node.op_type in adding):
            nodes.add(index)
    return nodes


def _masks(graph: Graph, constants: Mapping[str, float]) -> set[int]:
    """A clamped fill overflows once a score is added, and a row of nothing else is then NaN."""
    fills = {name for name, value in constants.items() if value >= MASK_MAGNITUDE}
    filling = _KEEP_THE_SIZE | {"Add", "Sub"}
    starts = {index for index in _readers(graph, fills) if graph.nodes[index].op_type in filling}
    starts = {index for index in starts if _floats_made(graph, index)}
    return starts | _followed(graph, graph.written_by(starts), _ARITHMETIC) | _given_masks(graph)


def _given_masks(graph: Graph) -> set[int]:
    """An input that is added to a Softmax's scores is a mask, even if the samples hide nothing."""

    def moves(index: int) -> bool:
        return graph.nodes[index].op_type in _MOVERS and len(_floats_read(graph, index)) == 1

    given, nodes = set(graph.inputs), set()
    for index, node in enumerate(graph.nodes):
        if given.isdisjoint(_floats_read(graph, index)):
            continue
        softmaxes = {i for i in _users(graph, index) if graph.nodes[i].op_type == "Softmax"}
        if moves(index):
            given.update(_floats_made(graph, index))
        elif node.op_type == "Add" and softmaxes:
            on_the_way = graph.ancestors(given.intersection(graph.reads[index]), by_value=True)
            nodes |= {index, *softmaxes, *filter(moves, on_the_way)}
    return nodes


def _whole_numbers(graph: Graph) -> set[int]:
    """Ids, indices, positions and counts. FP16 has no odd number over 2048, and BF16 over 256."""

    def counts(index: int) -> bool:
        node = graph.nodes[index]
        if node.op_type in ("Cast", "CastLike"):
            return graph.element_type(node.input[0]) in _WIDE_NUMBERS
        return node.op_type in ("CumSum", "Range")

    def only_scales_by_a_size(index: int) -> bool:
        sizes = nodes.intersection(_float_sources(graph, index))
        scales = graph.nodes[index].op_type in ("Div", "Mul") and index not in graph.derived
        return scales and sizes <= graph.derived

    starts = {i for i in range(len(graph.nodes)) if counts(i) and _floats_made(graph, i)}
    nodes = starts | _followed(graph, graph.written_by(starts), mixing=_MOVERS | {"Add", "Sub"})
    return {index for index in nodes if not only_scales_by_a_size(index)}


def _angles(graph: Graph, facts: Mapping[str, Fact]) -> set[int]:
    """Angles and indices that are made from the inputs by formula, as from a float timestep."""

    def is_layer(index: int) -> bool:
        node = graph.nodes[index]
        if node.op_type not in noise.PRODUCTS:
            return node.op_type in noise.HOLD_PRODUCTS
        shapes = [shape_of(graph, facts, name) for name in node.input if name]
        return not all(shapes[:2]) or noise.terms_of(node, shapes) > _MOST_COORDINATES

    learned: set[int] = set()
    found: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if is_layer(index) or not learned.isdisjoint(_float_sources(graph, index)):
            learned.add(index)
        elif node.op_type in _NEED_EVERY_DIGIT or _casts_to_number(graph, index):
            found.add(index)
    return spread(found, lambda index: _float_sources(graph, index))


def shape_of(graph: Graph, facts: Mapping[str, Fact], name: str) -> tuple[int, ...]:
    """Empty if it is unknown."""
    if name in graph.initializers:
        return tuple(graph.initializers[name].dims)
    return facts[name].shape if name in facts else ()


def _followed(graph: Graph, values: Collection[str], mixing: Collection[str]) -> set[int]:
    """The nodes that these values reach through arithmetic.

    A node that also reads other data passes them on only if it is one of `mixing`.
    """
    carriers, nodes = set(values), _readers(graph, values)
    for index, node in enumerate(graph.nodes):
        if index in nodes and _is_arithmetic(graph, index):
            alone = all(n in carriers or graph.is_derived(n) for n in _floats_read(graph, index))
            if alone or node.op_type in mixing:
                carriers.update(_floats_made(graph, index))
                nodes |= _users(graph, index)
    return nodes


def _uniform_constants(graph: Graph) -> Mapping[str, float]:
    """The float constants whose elements are zero, infinite or of one magnitude, with that."""
    if graph not in _uniform:
        _uniform[graph] = dict(_read_uniform_constants(graph))
    return _uniform[graph]


def _read_uniform_constants(graph: Graph) -> Iterator[tuple[str, float]]:
    for name, tensor in graph.initializers.items():
        if tensor.data_type in _FLOATS:
            if size := _only_magnitude(read_tensor(tensor, graph.weights_folder)):
                yield name, size
    for node in graph.nodes:
        if node.op_type in ("Constant", "ConstantOfShape") and node.attribute:
            if graph.element_type(node.output[0]) in _FLOATS:
                if size := _only_magnitude(_value_of(node.attribute[0], graph)):
                    yield node.output[0], size


def _value_of(attribute: onnx.AttributeProto, graph: Graph) -> np.ndarray:
    if attribute.HasField("t"):
        return read_tensor(attribute.t, graph.weights_folder)
    return np.asarray(attribute.floats or [attribute.f], np.float32)


def _only_magnitude(value: np.ndarray) -> float:
    """Zero if there is none, or several."""
    flat, largest = value.reshape(-1), 0.0
    for part in (flat[:_FIRST_LOOK], flat):
        sizes = np.abs(convert(part, np.float32))
        sizes = sizes[(sizes > 0) & (sizes < math.inf)]
        largest = float(sizes.max(initial=0))
        if (sizes != largest).any():
            return 0.0
    return largest


def _rounded(value: float, dtype: np.dtype) -> float:
    return float(convert(np.asarray(value, np.float32), dtype))


def _readers(graph: Graph, tensors: Collection[str]) -> set[int]:
    return {reader for name in tensors for reader in graph.consumers.get(name, ())}


def _users(graph: Graph, index: int) -> set[int]:
    return _readers(graph, _floats_made(graph, index))


def _is_arithmetic(graph: Graph, index: int) -> bool:
    return graph.nodes[index].op_type in _ARITHMETIC and bool(_floats_made(graph, index))


def _floats_read(graph: Graph, index: int) -> list[str]:
    return [name for name in graph.reads[index] if graph.element_type(name) in _FLOATS]


def _floats_made(graph: Graph, index: int) -> list[str]:
    return [name for name in graph.writes[index] if graph.element_type(name) in _FLOATS]


def _casts_to_number(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    return node.op_type == "Cast" and graph.element_type(node.output[0]) in _WIDE_NUMBERS


def _float_sources(graph: Graph, index: int) -> list[int]:
    return [graph.producer[name] for name in _floats_read(graph, index) if name in graph.producer]
