"""Walks an experiment's nodes, with perturbed runs in step beside the exact one."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from bisect_trt.engines.keys import tensors_digest
from bisect_trt.engines.reference import noise
from bisect_trt.engines.reference.kernels import Kernel, Kernels, NoResultError
from bisect_trt.engines.reference.operators import learn_types
from bisect_trt.experiment import Experiment
from bisect_trt.graph import precision, weights
from bisect_trt.graph.index import Graph, bodies
from bisect_trt.graph.types import LOW_FLOATS, numpy_type
from bisect_trt.numerics.envelope import Envelope, summarise
from bisect_trt.numerics.evaluation import Evaluation, Fact, Gap, Question
from bisect_trt.numerics.rounding import (
    MANTISSA_BITS,
    is_float,
    largest_finite,
    largest_magnitude,
    round_mantissa,
    through,
)

_LOST = object()  # A perturbed run could not compute this.
_LARGEST_PERTURBED_WEIGHT = 1 << 20
_MOST_VALUES_IN_A_SHAPE = 16


class Interpreter:
    """The reference for one graph, in this process."""

    def __init__(self, graph: Graph, kernels: Kernels, float32_bits: int) -> None:
        learn_types(graph, kernels.result_types)
        self.graph = graph
        self.kernels = kernels
        self.float32_bits = float32_bits
        self._promoted: dict[int, onnx.NodeProto] = {}
        self._draws: dict[tuple[int, str], list[Any]] = {}

    def __call__(self, experiment: Experiment, question: Question) -> Evaluation:
        return _Pass(self, experiment, question).run()

    def first_draw(self, index: int, values: Sequence[Any], results: list[Any]) -> list[Any]:
        """A random node gives the same in every pass, so that sizes which hang on it stay put."""
        arrays = {str(i): value for i, value in enumerate(values) if isinstance(value, np.ndarray)}
        return self._draws.setdefault((index, tensors_digest(arrays)), results)

    def promoted(self, index: int) -> onnx.NodeProto:
        """ORT's own FP16 kernels drop some roundings and keep others, so none of them is used."""
        if index not in self._promoted:
            node = onnx.NodeProto()
            node.CopyFrom(self.graph.nodes[index])
            for tensor in weights.all_tensors(holder := onnx.GraphProto(node=[node])):
                if weights.is_external(tensor):
                    weights.embed(tensor, self.graph.weights_folder)
            precision.promote(holder.node[0], precision.weight_converter(self.graph, None))
            self._promoted[index] = holder.node[0]
        return self._promoted[index]


class _Pass:
    """Each live tensor is a list of lanes: the exact run, the rounded runs, then two pushed runs.

    A list of one lane stands for a tensor that is the same in all of them.
    """

    def __init__(
        self, interpreter: Interpreter, experiment: Experiment, question: Question
    ) -> None:
        self.interpreter = interpreter
        self.graph = graph = interpreter.graph
        self.experiment = experiment
        self.question = question
        self.given = {**experiment.feeds, **experiment.constants}
        self.live: dict[str, list[Any]] = {}
        self.wanted = set(experiment.outputs)
        self.tensors: dict[str, np.ndarray] = {}
        self.envelopes: dict[str, Envelope] = {}
        self.facts: dict[str, Fact] = {}
        self.gaps: dict[str, Gap] = {}
        self.substituted: list[str] = []
        perturbed = question.rounded_runs or question.narrow
        self.retyped = precision.node_types(graph, experiment) if perturbed else {}

    def run(self) -> Evaluation:
        graph, nodes = self.graph, sorted(self.experiment.nodes)
        readers = Counter(name for index in nodes for name in graph.reads[index])
        for name in (*self.given, *self.wanted):
            if graph.producer.get(name) not in self.experiment.nodes and (lanes := self._get(name)):
                self._record(name, lanes)
        for index in nodes:
            inputs = [self._get(name) for name in graph.reads[index]]
            if all(inputs):
                for name, lanes in self._compute(index, inputs).items():
                    self._record(name, lanes)
                    if readers[name] and name not in self.given:
                        self.live[name] = lanes
            for name in graph.reads[index]:
                readers[name] -= 1
                if not readers[name]:
                    self.live.pop(name, None)
        return Evaluation(
            self.tensors, self.envelopes, self.facts, self.gaps, tuple(self.substituted)
        )

    def _get(self, name: str) -> list[Any]:
        if name in self.given:
            return [_widen(self.given[name])]
        if name in self.graph.initializers:
            tensor = self.graph.initializers[name]
            return [_widen(weights.read_tensor(tensor, self.graph.weights_folder))]
        return self.live.get(name, [])

    def _compute(self, index: int, inputs: list[list[Any]]) -> dict[str, list[Any]]:
        graph = self.graph
        node, writes = graph.nodes[index], graph.writes[index]
        if index in graph.literals and node.attribute[0].name == "value":
            value = weights.read_tensor(node.attribute[0].t, graph.weights_folder)
            return {writes[0]: [_widen(value)]}

        values = [lanes[0] for lanes in inputs]
        if self.question.narrow:
            values = [
                self._narrow_input(index, *pair)
                for pair in zip(graph.reads[index], values, strict=True)
            ]
        try:
            results, kernel, substituted = self.interpreter.kernels.run(
                self.interpreter.promoted(index), values, graph.model, graph.types
            )
        except NoResultError as error:
            self.gaps[node.name] = error.gap
            return {}
        if substituted:
            self.substituted.append(node.name)
        if index in graph.random:
            results = self.interpreter.first_draw(index, values, results)
        results = [_widen(result) for result in results]
        if self.question.narrow:
            formats = [self._format(index, name) for name in writes]
            results = [_hold(*pair) for pair in zip(results, formats, strict=True)]

        runs = [results]
        if self.question.rounded_runs:
            runs += self._perturbed(index, kernel, inputs, results)
        return {name: [run[i] for run in runs] for i, name in enumerate(writes)}

    def _perturbed(
        self, index: int, kernel: Kernel, inputs: list[list[Any]], exact: list[Any]
    ) -> list[list[Any]]:
        graph, trials = self.graph, self.question.rounded_runs
        node = graph.nodes[index]
        input_bits = [
            self._input_bits(index, *pair) for pair in zip(graph.reads[index], inputs, strict=True)
        ]
        output_bits = [
            self._output_bits(index, *pair) for pair in zip(graph.writes[index], exact, strict=True)
        ]
        varied = any(len(lanes) > 1 for lanes in inputs) or any(input_bits)
        if not varied and not any(output_bits):
            return []

        def lane(number: int) -> list[Any]:
            return [lanes[number] if number < len(lanes) else lanes[0] for lanes in inputs]

        def rounded(values: Sequence[Any], bits: Sequence[int], trial: int, salt: int) -> list[Any]:
            return [
                round_mantissa(
                    value, kept, (index * 64 + trial) * 16 + salt + i if trial > 1 else None
                )
                if kept and isinstance(value, np.ndarray)
                else value
                for i, (value, kept) in enumerate(zip(values, bits, strict=True))
            ]

        def attempt(values: Sequence[Any]) -> list[Any]:
            if not any(value is _LOST for value in values):
                with contextlib.suppress(Exception):
                    return [_widen(result) for result in kernel(values)]
            return [_LOST] * len(exact)

        read = [rounded(lane(trial), input_bits, trial, 0) for trial in range(1, trials + 1)]
        runs = [
            rounded(attempt(values) if varied else exact, output_bits, trial, 8)
            for trial, values in enumerate(read, 1)
        ]
        deciding = varied and noise.decides(node, exact[0])
        if deciding or any(len(lanes) > trials + 1 for lanes in inputs):
            for number, sign in ((trials + 1, 1), (trials + 2, -1)):
                values = lane(number)
                for i, value in enumerate(values if deciding else ()):
                    if _like(value, inputs[i][0]):
                        others = [run[i] for run in read if _like(run[i], value)]
                        shift = noise.push(node, i, inputs[i][0], others)
                        values[i] = (
                            np.asarray(value + sign * shift, value.dtype)
                            if np.any(shift)
                            else value
                        )
                runs.append(attempt(values))
        return runs

    def _format(self, index: int, tensor: str) -> int:
        """The type in which the candidate holds a tensor that this node reads or writes."""
        return self.retyped.get(self.graph.nodes[index].name) or self.graph.element_type(tensor)

    def _bits(self, index: int, tensor: str) -> int:
        element = self._format(index, tensor)
        bits = MANTISSA_BITS[numpy_type(element).name] if element in LOW_FLOATS else 23
        if any(bodies(self.graph.nodes[index])) and self.experiment.config.precision == "bf16":
            bits = MANTISSA_BITS["bfloat16"]
        return min(bits, self.interpreter.float32_bits)

    def _input_bits(self, index: int, name: str, lanes: list[Any]) -> int:
        """Zero where the node reads the tensor as it is."""
        if not _is_wide_float(lanes[0]):
            return 0
        if name in self.graph.initializers and lanes[0].size > _LARGEST_PERTURBED_WEIGHT:
            return 0  # The other operand's noise stands in for it, at far less cost.
        node = self.graph.nodes[index]
        lowered = self.retyped.get(node.name) in LOW_FLOATS and len(lanes) == 1
        if node.op_type in ("Resize", "Upsample") and name != node.input[0]:
            return 0
        return self._bits(index, name) if lowered or node.op_type in noise.ROUNDS_INPUTS else 0

    def _output_bits(self, index: int, name: str, exact: Any) -> int:
        op_type = self.graph.nodes[index].op_type
        if not _is_wide_float(exact) or op_type in noise.EXACT_OPS:
            return 0
        if self._format(index, name) not in LOW_FLOATS and op_type not in noise.ROUNDS_INPUTS:
            # Sizes, positions and indices are often computed in FP32, and there they are exact.
            if index in self.graph.derived or op_type == "Cast" or _is_integral(exact):
                return 0
        return self._bits(index, name)

    def _narrow_input(self, index: int, name: str, value: Any) -> Any:
        element = self._format(index, name)
        producer = self.graph.producer.get(name)
        constant = name in self.graph.initializers or producer in self.graph.literals
        if constant and element in LOW_FLOATS and _is_wide_float(value):
            limit = largest_finite(numpy_type(element))
            value = np.asarray(np.where(np.isinf(value), value, value.clip(-limit, limit)))
        elif name in self.live and element == self._format(self.graph.producer[name], name):
            return value  # Its producer has held it to this type already.
        return _hold(value, element)

    def _record(self, name: str, lanes: list[Any]) -> None:
        exact = lanes[0]
        if not isinstance(exact, np.ndarray):
            return
        trials, ranges = self.question.rounded_runs, self.question.ranges
        envelope = Envelope()
        if len(lanes) > 1 and (name in self.wanted or ranges):
            runs = [run if isinstance(run, np.ndarray) else None for run in lanes[1:]]
            envelope = summarise(exact, runs[:trials], runs[trials:])
        if name in self.wanted:
            self.tensors[name] = exact
            self.envelopes[name] = envelope
        few = exact.dtype.kind in "iu" and exact.ndim < 2 and exact.size <= _MOST_VALUES_IN_A_SHAPE
        peak = largest_magnitude(exact) if ranges and is_float(exact.dtype) else 0.0
        values = tuple(exact.reshape(-1).tolist()) if few else None
        self.facts[name] = Fact(exact.shape, exact.dtype.name, values, peak, envelope.bulk)


def _widen(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return value.astype(object)
    narrow = isinstance(value, np.ndarray) and value.dtype.name in MANTISSA_BITS
    return value.astype(np.float32) if narrow else value


def _hold(value: Any, element: int) -> Any:
    if element in LOW_FLOATS and _is_wide_float(value):
        return through(value, numpy_type(element))
    return value


def _is_wide_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.char in "fd"


def _is_integral(array: np.ndarray) -> bool:
    return all((part == np.rint(part)).all() for part in (array.reshape(-1)[:8], array))


def _like(value: Any, other: Any) -> bool:
    return isinstance(value, np.ndarray) and value.shape == getattr(other, "shape", None)
