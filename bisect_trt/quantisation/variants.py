"""Writes a quantised model with some quantisers removed, or put on another grid."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_trt.graph import weights
from bisect_trt.graph.index import Graph, all_nodes, bodies, reads_of
from bisect_trt.graph.types import numpy_type, opset_of
from bisect_trt.quantisation.constants import constant
from bisect_trt.quantisation.grid import Grid
from bisect_trt.quantisation.quantisers import Pair, Quantiser
from bisect_trt.quantisation.twins import Bounds, Twins

# A new grid for each quantiser that changes, or None to remove it.
Plan = Mapping[Quantiser, Grid | None]
_NEVER_NEGATIVE = frozenset("Abs Exp HardSigmoid Relu Sigmoid Softmax Softplus Sqrt".split())
_CLIP_TAKES_INPUTS_FROM_OPSET = 11


class Variants:
    """All variants share `folder` for their weights, each of which is written once."""

    def __init__(
        self, graph: Graph, quantisers: Sequence[Quantiser], twins: Twins | None, folder: Path
    ) -> None:
        self.graph, self.quantisers, self.twins, self.folder = graph, quantisers, twins, folder
        self._file = weights.WeightFile(folder / "weights.bin")
        self._stored: dict[tuple[object, ...], onnx.TensorProto] = {}
        self._taken = {*graph.inputs, *graph.initializers}
        for node in all_nodes(graph.nodes):
            self._taken.update((node.name, *node.input, *node.output))

    def has_float(self, quantiser: Quantiser) -> bool:
        """Whether its values before quantisation are known. If not, its loss cannot be counted."""
        if not quantiser.is_weight:
            return True
        twins = self.twins
        return twins is not None and (not quantiser.is_stored or quantiser in twins.weights)

    def float_values(self, weight: Quantiser) -> np.ndarray:
        if not self.has_float(weight):
            return self._quantised_values(weight)
        if self.twins and weight in self.twins.weights:
            return self.twins.weights[weight]()
        return self._source(weight).astype(np.float32, copy=False)

    def folded(self, quantiser: Quantiser) -> Bounds | None:
        """ONNX Runtime's quantiser drops a Relu or a Clip, where the pair's range does its work."""
        if quantiser.is_weight or not quantiser.grid.starts_at_zero:
            return None
        if self.twins and quantiser in self.twins.folded:
            return self.twins.folded[quantiser]
        maker = self.graph.producer.get(quantiser.source)
        if maker is None or self.graph.nodes[maker].op_type in _NEVER_NEGATIVE:
            return None
        # Calibration reaches the end of a ReLU6 exactly, and that of anything else by chance.
        end = float(np.ptp(quantiser.grid.limits) * quantiser.grid.scale.max())
        return 0.0, 6.0 if abs(end - 6) < 1e-3 else np.inf

    def to_deploy(self, plan: Plan) -> onnx.ModelProto:
        """Pairs stay where they were, under their own names."""
        return _Edit(self, plan, simulated=False).model(self.graph.outputs)

    def to_simulate(self, plan: Plan, outputs: Sequence[str]) -> onnx.ModelProto:
        """The same values, with each weight's pair worked out once instead of at every run."""
        return _Edit(self, plan, simulated=True).model(outputs)

    def weight(self, name: str, key: object, make: Callable[[], np.ndarray]) -> onnx.TensorProto:
        if (name, key) not in self._stored:
            array = make()
            if array.itemsize > 1:
                tensor = self._file.store(name, array)
            else:  # ONNX packs the types of under a byte.
                tensor = numpy_helper.from_array(array, name)
                self._file.take(tensor, self.folder)
            self._stored[name, key] = tensor
        return self._stored[name, key]

    def on_grid(self, weight: Quantiser, grid: Grid | None) -> np.ndarray:
        if grid is weight.grid:
            return self._quantised_values(weight)
        return (
            self.float_values(weight)
            if grid is None
            else grid.round_trip(self.float_values(weight))
        )

    def adopt(self, tensor: onnx.TensorProto) -> None:
        """Makes an external weight of the graph's refer to our copy of it."""
        if self.folder == self.graph.weights_folder:
            return
        key = (*(entry.value for entry in tensor.external_data), tensor.name, "copy")
        if key not in self._stored:
            self._file.take(tensor, self.graph.weights_folder)
            self._stored[key] = onnx.TensorProto.FromString(tensor.SerializeToString())
        tensor.CopyFrom(self._stored[key])

    def new_name(self, wish: str) -> str:
        while wish in self._taken:
            wish += "_"
        return wish

    def _source(self, weight: Quantiser) -> np.ndarray:
        values = constant(self.graph, weight.source)
        assert values is not None
        return values

    def _quantised_values(self, weight: Quantiser) -> np.ndarray:
        if weight.is_stored:
            return weight.grid.restore(self._source(weight))
        return weight.grid.round_trip(self._source(weight))


class _Edit:
    def __init__(self, variants: Variants, plan: Plan, *, simulated: bool) -> None:
        self.variants, self.graph, self.simulated = variants, variants.graph, simulated
        self.replaced: dict[int, list[onnx.NodeProto]] = {}
        self.added: dict[str, onnx.TensorProto] = {}
        self.aliases: dict[str, str] = {}
        self.retyped: set[str] = set()  # Codes whose annotations no longer hold.
        changed = {reader for quantiser in plan for reader in quantiser.readers}
        for quantiser in variants.quantisers:
            # A bias's scale must follow those of its layer. In float it suits any, and TensorRT.
            follows = quantiser.is_bias and changed.intersection(quantiser.readers)
            grid = None if follows else plan.get(quantiser, quantiser.grid)
            for pair in quantiser.pairs:
                bounds = variants.folded(quantiser) if pair.source == quantiser.source else None
                if quantiser.is_weight and (simulated or grid is None):
                    self._fold(quantiser, pair, grid)
                elif grid is None:
                    self._bypass(pair, bounds)
                elif simulated and self.graph.nodes[pair.dequantise].op_type.startswith("TRT_FP8"):
                    self._spell_out_fp8(pair, grid)
                elif grid is not quantiser.grid:
                    self._rescale(quantiser, pair, grid, bounds)

    def model(self, outputs: Sequence[str]) -> onnx.ModelProto:
        graph = self.graph
        nodes = [new for i, node in enumerate(graph.nodes) for new in self.replaced.get(i, [node])]
        kept_names = {*outputs, *(n for node in nodes if any(bodies(node)) for n in reads_of(node))}
        aliases = {new: old for new, old in self.aliases.items() if new not in kept_names}

        def behind(name: str) -> str:
            return behind(aliases[name]) if name in aliases else name

        needed, live = set(outputs), []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                live.append(node)
                needed.update(map(behind, reads_of(node)))

        model = onnx.ModelProto()
        model.CopyFrom(graph.model)
        part = model.graph
        for name in ("node", "initializer", "input", "value_info"):
            part.ClearField(name)  # type: ignore[arg-type]
        part.node.extend(reversed(live))
        for node in part.node:
            if aliases.keys() & set(node.input):
                node.input[:] = list(map(behind, node.input))
        part.initializer.extend(t for name, t in graph.initializers.items() if name in needed)
        for tensor in filter(weights.is_external, weights.all_tensors(part)):
            self.variants.adopt(tensor)
        part.initializer.extend(t for name, t in self.added.items() if name in needed)
        part.input.extend(graph.inputs.values())
        if self.simulated:
            part.ClearField("output")
            part.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        else:
            needed -= self.retyped
            part.value_info.extend(v for v in graph.model.graph.value_info if v.name in needed)
        return model

    def _constant(self, wish: str, value: np.ndarray) -> str:
        name = self.variants.new_name(wish)
        self.added[name] = self.variants.weight(name, value.tobytes(), lambda: value)
        return name

    def _float_type(self, tensor: str) -> np.dtype:
        return numpy_type(self.graph.element_type(tensor) or onnx.TensorProto.FLOAT)

    def _fold(self, weight: Quantiser, pair: Pair, grid: Grid | None) -> None:
        dtype = np.dtype(np.float32) if self.simulated else self._float_type(pair.result)
        self.replaced[pair.dequantise] = []
        self.added[pair.result] = self.variants.weight(
            pair.result,
            (grid, dtype),
            lambda: self.variants.on_grid(weight, grid).astype(dtype, copy=False),
        )

    def _bypass(self, pair: Pair, bounds: Bounds | None) -> None:
        name, source = self.graph.nodes[pair.dequantise].name, pair.source
        dtype, nodes = self._float_type(pair.result), []
        if self._float_type(source) != dtype and self.graph.element_type(source):
            source = self.variants.new_name(f"{pair.result}/cast")
            to = self.graph.element_type(pair.result) or onnx.TensorProto.FLOAT
            nodes.append(helper.make_node("Cast", [pair.source], [source], source, to=to))
        if bounds is None:
            self.aliases[pair.result] = source
        self.replaced[pair.dequantise] = [*nodes, self._bounded(source, pair.result, name, bounds)]

    def _bounded(self, source: str, result: str, name: str, ends: Bounds | None) -> onnx.NodeProto:
        if ends is None or ends == (0, np.inf):
            return helper.make_node("Relu" if ends else "Identity", [source], [result], name)
        if opset_of(self.graph.model) < _CLIP_TAKES_INPUTS_FROM_OPSET:
            return helper.make_node("Clip", [source], [result], name, min=ends[0], max=ends[1])
        dtype = self._float_type(result if result in self.graph.producer else source)
        read = [self._constant(f"{result}/{end}", np.array(end, dtype)) for end in ends]
        return helper.make_node("Clip", [source, *read], [result], name)

    def _rescale(self, quantiser: Quantiser, pair: Pair, grid: Grid, bounds: Bounds | None) -> None:
        """Scales are often shared between quantisers, so it gets tensors of its own."""
        retyped = grid.dtype != quantiser.grid.dtype
        for index in (pair.quantise, pair.dequantise):
            if index is None:
                continue
            node, before = onnx.NodeProto(), []
            node.CopyFrom(self.graph.nodes[index])
            scale = grid.scale.astype(self._float_type(node.input[1]))
            node.input[1] = self._constant(f"{quantiser.name}/scale_{scale.dtype}", scale)
            if retyped or any(node.input[2:]):
                zero = grid.zero.astype(grid.dtype)
                node.input[2:] = [self._constant(f"{quantiser.name}/zero", zero)]
            if pair.quantise is None:
                codes = grid.codes(self.variants.float_values(quantiser))
                stored = numpy_type(self.graph.element_type(node.input[0]))
                codes = codes if retyped else codes.astype(stored)
                node.input[0] = self._constant(f"{quantiser.name}/codes", codes)
            if index == pair.quantise and retyped:
                self.retyped.update(node.output)
                _set_attribute(node, "output_dtype", None)
            if index == pair.quantise and bounds and not grid.starts_at_zero:
                node.input[0] = name = self.variants.new_name(f"{node.output[0]}/bounded")
                before = [self._bounded(pair.source, name, name, bounds)]
            if grid.per == "channel":
                _set_attribute(node, "axis", grid.axis)
            self.replaced[index] = [*before, node]

    def _spell_out_fp8(self, pair: Pair, grid: Grid) -> None:
        """The reference lacks ModelOpt's own FP8 pair, and older opsets lack the type."""
        nodes: list[onnx.NodeProto] = []

        def op(op_type: str, *read: str | float) -> str:
            name = self.variants.new_name(f"{pair.result}/{len(nodes)}")
            inputs = [
                each
                if isinstance(each, str)
                else self._constant(f"{name}/{i}", np.array(each, "f"))
                for i, each in enumerate(read)
            ]
            nodes.append(helper.make_node(op_type, inputs, [name], name))
            return name

        scale = float(grid.scale.max())
        scaled = op("Clip", op("Div", pair.source, scale), *grid.limits)
        exponent = op("Floor", op("Div", op("Log", op("Abs", scaled)), float(np.log(2))))
        step = op("Pow", 2.0, op("Sub", op("Max", exponent, -6.0), 3.0))
        op("Mul", op("Mul", op("Round", op("Div", scaled, step)), step), scale)
        nodes[-1].output[0] = pair.result
        self.replaced[pair.dequantise] = nodes


def _set_attribute(node: onnx.NodeProto, name: str, value: int | None) -> None:
    others = [each for each in node.attribute if each.name != name]
    node.ClearField("attribute")
    node.attribute.extend(
        others if value is None else [*others, helper.make_attribute(name, value)]
    )
