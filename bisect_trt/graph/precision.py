"""Changes the float type in which nodes compute, by Casts. Names and the interface stay."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bisect_trt.core.experiment import BuildConfig, Experiment
from bisect_trt.graph.extract import original_name
from bisect_trt.graph.index import Graph, bodies, reads_of
from bisect_trt.graph.types import LOW_FLOATS, PRECISION_TYPES, formal_at, numpy_type, schema_of
from bisect_trt.graph.weights import WeightFile, read_tensor

_FLOATS = LOW_FLOATS | {TensorProto.FLOAT}
# The last three read a type off an attribute or an input that conversion does not follow.
_NEVER_RETYPED = frozenset({"Constant", "Shape", "Size", "EyeLike", "CastLike", "BitCast"})

# Elements. FP32 copies of such weights would soon pass the 2 GB that a model can hold inline.
_NEVER_COPIED_WIDER_FROM = 1 << 18


class WeightConverter(Protocol):
    def __call__(self, tensor: TensorProto, element_type: int, divisor: int = 1) -> TensorProto: ...


@dataclass(frozen=True)
class Divisors:
    """The powers of two by which a scaled product's two operands are divided."""

    data: int = 1
    weights: int = 1

    @property
    def result(self) -> int:
        return self.data * self.weights


def node_types(graph: Graph, experiment: Experiment, *, lower: bool = True) -> dict[str, int]:
    """The nodes, by name, that this experiment computes in another type than the model's."""
    wanted: dict[str, int] = {}
    if lower and experiment.config.precision:
        low = PRECISION_TYPES[experiment.config.precision]
        kept = experiment.widened | pinned_nodes(graph, experiment.config) | _size_arithmetic(graph)
        for index in experiment.nodes - kept:
            if _can_retype(graph, index, {TensorProto.FLOAT}):
                wanted[graph.nodes[index].name] = low
    for index in experiment.nodes & experiment.widened:
        if _can_retype(graph, index, LOW_FLOATS):
            wanted[graph.nodes[index].name] = TensorProto.FLOAT
    return wanted


def low_nodes(graph: Graph, experiment: Experiment) -> dict[int, np.dtype]:
    """The nodes that compute in a 16-bit type, in order."""
    retyped = node_types(graph, experiment)
    elements = {
        index: retyped.get(graph.nodes[index].name) or graph.element_type(graph.writes[index][0])
        for index in sorted(experiment.nodes - graph.literals)
        if graph.writes[index]
    }
    return {i: numpy_type(element) for i, element in elements.items() if element in LOW_FLOATS}


def pinned_nodes(graph: Graph, config: BuildConfig) -> frozenset[int]:
    """Those that the user's layer precisions hold in FP32."""
    return frozenset(graph.index[name] for name in config.pinned if name in graph.index)


def can_widen(graph: Graph, index: int) -> bool:
    return _can_retype(graph, index, _FLOATS) and all(
        graph.element_type(name) in _FLOATS for name in graph.writes[index]
    )


def formats_to_assume(
    graph: Graph, experiment: Experiment, *, narrow: bool
) -> tuple[str, list[int]]:
    """For the reference: the precision, and the nodes that are spared it.

    Where the builder has a choice, ranges are those of FP16 and rounding is that of BF16. A node
    that the user pinned has FP32's range, but a builder may still round what goes in and out.
    """
    config = experiment.config
    if narrow:
        return config.precision, sorted(experiment.widened | pinned_nodes(graph, config))
    return config.coarsest, sorted(experiment.widened)


def clamp(array: np.ndarray, element_type: int) -> np.ndarray:
    dtype = numpy_type(element_type)
    return np.asarray(within_range(array.astype(np.float32, copy=False), dtype), dtype)


def within_range(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As converters do: a finite constant beyond the type's range becomes its largest value."""
    largest = float(ml_dtypes.finfo(dtype).max)
    if -largest <= array.min(initial=0) and array.max(initial=0) <= largest:
        return array
    return np.asarray(np.where(np.isinf(array), array, array.clip(-largest, largest)))


def weight_converter(graph: Graph, file: WeightFile | None) -> WeightConverter:
    """With a file, each large weight is converted once and then shared by all experiments."""
    stored: dict[tuple[bytes, int, int], TensorProto] = {}

    def convert(tensor: TensorProto, element_type: int, divisor: int = 1) -> TensorProto:
        key = (tensor.SerializeToString(), element_type, divisor)
        if key in stored:
            return stored[key]
        array = read_tensor(tensor, graph.weights_folder)
        array = clamp(array if divisor == 1 else array.astype(np.float32) / divisor, element_type)
        if file is None or not tensor.external_data:
            return numpy_helper.from_array(array)
        return stored.setdefault(key, file.store("", array))

    return convert


def retype(
    model: onnx.ModelProto,
    graph: Graph,
    wanted: Mapping[str, int],
    convert: WeightConverter,
    summed: Mapping[str, int] | None = None,
    scaled: Mapping[str, Divisors] | None = None,
) -> None:
    """Rewrites `model`, an extract of `graph`, in place.

    Both of the last are about products that `wanted` has in FP32. `summed` gives a 16-bit type for
    their two operands. `scaled` gives the divisors with which they run in FP16.
    """
    if not wanted:
        return
    part = model.graph
    retyper = _Retyper(model, graph, convert)
    for original in part.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        if node.name not in wanted:
            retyper.add_unchanged(node)
        elif scaled and node.name in scaled:
            retyper.add_scaled_down(node, scaled[node.name])
        else:
            retyper.add_retyped(node, wanted[node.name], (summed or {}).get(node.name))
    retyper.cast_back(value.name for value in part.output)
    _replace_nodes(part, retyper.nodes)


class _Retyper:
    """Collects a model's nodes in order, with a Cast wherever a reader needs another type."""

    def __init__(self, model: onnx.ModelProto, graph: Graph, convert: WeightConverter) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._model, self._graph, self._convert = model, graph, convert
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t
        self._held: dict[str, int] = {}  # The type of each tensor whose producer was retyped.
        self._copies: set[str] = set()

    def add_unchanged(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Shape" and node.input[0] in self._held:
            node.input[0] = self._name_in(node.input[0], self._held[node.input[0]])
        else:
            self.cast_back(reads_of(node))
        self.nodes.append(node)

    def add_retyped(self, node: onnx.NodeProto, target: int, operand_type: int | None) -> None:
        """With an `operand_type`, the first two inputs are rounded to it and widened again."""
        schema = schema_of(self._model, node)
        assert schema is not None
        for position, name in enumerate(node.input):
            if operand_type is not None and position < 2:
                node.input[position] = self._widened_from(name, operand_type)
            elif name and self._declared(name) in _FLOATS:
                if not _takes_any_float(schema.inputs, position):
                    element_type = self._declared(name)
                elif node.op_type == "Cast":
                    element_type = self._current(name)
                else:
                    element_type = target
                node.input[position] = self._as_type(name, element_type)
        for position, name in enumerate(node.output):
            if self._declared(name) in _FLOATS and _takes_any_float(schema.outputs, position):
                self._held[name] = target
                node.output[position] = self._name_in(name, target)
        _retype_attributes(node, target, self._convert)
        self.nodes.append(node)

    def add_scaled_down(self, node: onnx.NodeProto, divisors: Divisors) -> None:
        """The product runs in FP16 on divided operands, and is multiplied back up in FP32."""
        result, wide = node.output[0], TensorProto.FLOAT
        by_position = (divisors.data, divisors.weights, divisors.result)  # The last is for a bias.
        for position, name in enumerate(node.input):
            if name:
                node.input[position] = self._divided(name, by_position[position])
        small, widened = f"{result}/scaled", f"{result}/scaled/float32"
        node.output[0], self._held[result] = small, wide
        self.nodes.append(node)
        self._add_cast(small, widened, wide)
        self._add_multiple(widened, self._name_in(result, wide), divisors.result)

    def cast_back(self, names: Iterable[str]) -> None:
        """Makes sure that these tensors exist under their own names, in their own types."""
        for name in names:
            if name in self._held:
                self._as_type(name, self._declared(name))

    def _declared(self, name: str) -> int:
        return self._graph.element_type(original_name(name))

    def _current(self, name: str) -> int:
        return self._held.get(name, self._declared(name))

    def _name_in(self, name: str, element_type: int) -> str:
        if element_type == self._declared(name):
            return name
        return f"{name}/{numpy_type(element_type).name}"

    def _as_type(self, name: str, element_type: int) -> str:
        """The name of the tensor in this type. It is made if it does not exist yet."""
        current, copy = self._current(name), self._name_in(name, element_type)
        if current != element_type and copy not in self._copies:
            weight = self._constants.get(name)
            if weight is not None and not _is_widened_by_cast(weight, element_type):
                self._add_weight(copy, self._convert(weight, element_type))
            else:
                self._add_cast(self._name_in(name, current), copy, element_type)
        return copy

    def _widened_from(self, name: str, element_type: int) -> str:
        narrow, copy = self._as_type(name, element_type), f"{name}/widened"
        if copy not in self._copies:
            self._add_cast(narrow, copy, TensorProto.FLOAT)
        return copy

    def _divided(self, name: str, divisor: int) -> str:
        """The name of the tensor in FP16, after a division in FP32."""
        half, copy = TensorProto.FLOAT16, f"{name}/over{divisor}"
        if divisor == 1:
            return self._as_type(name, half)
        if copy in self._copies:
            return copy
        if name in self._constants:
            self._add_weight(copy, self._convert(self._constants[name], half, divisor))
        else:
            quotient = f"{copy}/float32"
            self._add_multiple(self._as_type(name, TensorProto.FLOAT), quotient, 1 / divisor)
            self._add_cast(quotient, copy, half)
        return copy

    def _add_multiple(self, source: str, copy: str, factor: float) -> None:
        weight = f"{source}/times{factor}"
        self._add_weight(weight, numpy_helper.from_array(np.array(factor, np.float32)))
        self.nodes.append(helper.make_node("Mul", [source, weight], [copy], f"{weight}/mul"))

    def _add_cast(self, source: str, copy: str, element_type: int) -> None:
        self._copies.add(copy)
        self.nodes.append(
            helper.make_node("Cast", [source], [copy], f"{copy}/cast", to=element_type)
        )

    def _add_weight(self, copy: str, tensor: TensorProto) -> None:
        self._copies.add(copy)
        self._model.graph.initializer.append(tensor)
        self._model.graph.initializer[-1].name = copy


def _replace_nodes(part: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Also drops the weights and constants that nothing reads any more."""
    used = {name for node in nodes for name in reads_of(node)} | {v.name for v in part.output}
    kept = [tensor for tensor in part.initializer if tensor.name in used]
    gone = {tensor.name for tensor in part.initializer} - used
    inputs = [value for value in part.input if value.name not in gone]
    part.ClearField("input")
    part.input.extend(inputs)
    part.ClearField("initializer")
    part.initializer.extend(kept)
    part.ClearField("node")
    part.node.extend(n for n in nodes if n.op_type != "Constant" or n.output[0] in used)


def _is_widened_by_cast(weight: TensorProto, element_type: int) -> bool:
    """A Cast gives the same values as a copy would, and a builder folds it."""
    is_large = math.prod(weight.dims) >= _NEVER_COPIED_WIDER_FROM
    return is_large and element_type == TensorProto.FLOAT


def promote(node: onnx.NodeProto, convert: WeightConverter) -> None:
    """Makes a node that is given FP32 for FP16 and BF16 compute in FP32 throughout."""
    _retype_attributes(node, TensorProto.FLOAT, convert, LOW_FLOATS)
    for body in bodies(node):
        body.ClearField("value_info")
        for value in (*body.input, *body.output):
            tensor_type = value.type.sequence_type.elem_type.tensor_type
            if value.type.HasField("tensor_type"):
                tensor_type = value.type.tensor_type
            if tensor_type.elem_type in LOW_FLOATS:
                tensor_type.elem_type = TensorProto.FLOAT
        for tensor in body.initializer:
            if tensor.data_type in LOW_FLOATS:
                name = tensor.name
                tensor.CopyFrom(convert(tensor, TensorProto.FLOAT))
                tensor.name = name
        for inner in body.node:
            promote(inner, convert)


def _retype_attributes(
    node: onnx.NodeProto, target: int, convert: WeightConverter, sources: Collection[int] = _FLOATS
) -> None:
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in sources:
            attribute.i = target
        elif attribute.HasField("t") and attribute.t.data_type in sources:
            attribute.t.CopyFrom(convert(attribute.t, target))


def _can_retype(graph: Graph, index: int, sources: Collection[int]) -> bool:
    node = graph.nodes[index]
    schema = schema_of(graph.model, node)
    if schema is None or node.op_type in _NEVER_RETYPED or any(bodies(node)):
        return False
    names = (*graph.reads[index], *graph.writes[index])
    if (
        index in graph.quantizers
        or index in graph.random
        or not all(map(graph.element_type, names))
    ):
        return False
    if node.op_type == "ConstantOfShape" and not node.attribute:
        return False
    return any(
        graph.element_type(name) in sources and _takes_any_float(formals, position)
        for formals, tensors in ((schema.inputs, node.input), (schema.outputs, node.output))
        for position, name in enumerate(tensors)
    )


def _takes_any_float(formals: Sequence[onnx.defs.OpSchema.FormalParameter], position: int) -> bool:
    # TensorRT takes BF16 wherever it takes FP16, even where an older opset does not list it.
    return "tensor(float16)" in formal_at(formals, position).types


def _size_arithmetic(graph: Graph) -> set[int]:
    """Float nodes that work out a size or a scale. Rounding those would change shapes."""
    exact: list[str] = []
    for node in graph.nodes:
        to_integer = node.op_type == "Cast" and graph.element_type(node.output[0]) not in _FLOATS
        if to_integer or node.op_type == "Range":
            exact += node.input
        elif node.op_type in ("Resize", "Upsample"):
            exact += node.input[1:]
    return graph.ancestors(filter(graph.is_derived, exact), by_value=True)
