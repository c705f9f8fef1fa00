"""Walks an experiment's nodes, with perturbed runs in step beside the exact one."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from bisect_trt.core.experiment import Experiment
from bisect_trt.engines.keys import tensors_digest
from bisect_trt.engines.reference import products, slices
from bisect_trt.engines.reference.kernels import Kernels, NoResultError
from bisect_trt.engines.reference.operators import learn_types
from bisect_trt.engines.reference.perturbed import (
    Formats,
    attempt,
    handed_over,
    is_wide_float,
    lane,
    perturbed_runs,
    runs_of_bodies,
    widen,
)
from bisect_trt.engines.reference.stored import LazyWeight, apply, left_in_file
from bisect_trt.graph import precision, weights
from bisect_trt.graph.index import Graph, bodies, reads_of
from bisect_trt.graph.types import LOW_FLOATS, numpy_type
from bisect_trt.numerics import noise
from bisect_trt.numerics.contenders import Contenders, contenders_of, picks_of
from bisect_trt.numerics.envelope import Envelope, summarise
from bisect_trt.numerics.evaluation import Evaluation, Fact, Gap, Question
from bisect_trt.numerics.rounding import (
    is_float,
    largest_magnitude,
    name_of,
    through,
)
from bisect_trt.numerics.suppression import Suppression, suppression_of

_MOST_VALUES_IN_A_SHAPE = 16
_SAMPLED = 500
Spill = Callable[[np.ndarray], np.ndarray]
Deliver = Callable[[str, np.ndarray], None]


class Interpreter:
    """The reference for one graph, in this process."""

    def __init__(
        self,
        graph: Graph,
        kernels: Kernels,
        float32_bits: int,
        remembered: slices.Remembered | None = None,
    ) -> None:
        learn_types(graph, kernels.result_types)
        self.graph = graph
        self.kernels = kernels
        self.float32_bits = float32_bits
        self._remembered = remembered or slices.Remembered()
        self._promoted: dict[int, onnx.NodeProto] = {}
        self._draws: dict[tuple[int, str], list[Any]] = {}

    def __call__(
        self,
        experiment: Experiment,
        question: Question,
        spill: Spill = lambda array: array,
        deliver: Deliver | None = None,
        on_node: Callable[[int], None] = lambda done: None,
    ) -> Evaluation:
        """`spill` may move a live tensor to a file. `deliver` takes the outputs, if given."""
        return _Pass(self, experiment, question, spill, deliver).run(on_node)

    def run_node(self, index: int, values: Sequence[Any], *, may_substitute: bool) -> slices.Answer:
        graph, node = self.graph, self.promoted(index)

        def run(arrays: Sequence[Any]) -> slices.Answer:
            return self.kernels.run(
                node, arrays, graph.model, graph.types, may_substitute=may_substitute
            )

        if not any(isinstance(value, LazyWeight) for value in values):
            return run(values)
        on_cpu = len(self.kernels.providers) == 1
        return slices.run_on_stored(node, values, run, self._remembered, on_cpu=on_cpu)

    def first_draw(self, index: int, values: Sequence[Any], results: list[Any]) -> list[Any]:
        """A random node gives the same in every pass, so that sizes which hang on it stay put."""
        arrays = {str(i): value for i, value in enumerate(values) if isinstance(value, np.ndarray)}
        return self._draws.setdefault((index, tensors_digest(arrays)), results)

    def promoted(self, index: int) -> onnx.NodeProto:
        """ORT's own FP16 kernels drop some roundings and keep others, so none of them is used."""
        if index not in self._promoted:
            node = onnx.NodeProto()
            node.CopyFrom(self.graph.nodes[index])
            holder = onnx.GraphProto(node=[node])
            for tensor in weights.all_tensors(holder):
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
        self,
        interpreter: Interpreter,
        experiment: Experiment,
        question: Question,
        spill: Spill,
        deliver: Deliver | None,
    ) -> None:
        self.spill = spill
        self.interpreter = interpreter
        self.graph = graph = interpreter.graph
        self.experiment = experiment
        self.question = question
        self.given = {**experiment.feeds, **experiment.constants}
        self.live: dict[str, list[Any]] = {}
        self.wanted = set(experiment.outputs)
        self.tensors: dict[str, np.ndarray] = {}
        self.deliver = deliver or self.tensors.__setitem__
        self.envelopes: dict[str, Envelope] = {}
        self.facts: dict[str, Fact] = {}
        self.gaps: dict[str, Gap] = {}
        self.substituted: list[str] = []
        perturbed = question.rounded_runs or question.narrow
        retyped = precision.node_types(graph, experiment) if perturbed else {}
        lowered = experiment.config.precision
        self.formats = Formats(graph, retyped, lowered, interpreter.float32_bits, question)
        kept = range(question.rounded_runs if question.keep_runs else 0)
        self.runs: list[dict[str, np.ndarray]] = [{} for _ in kept]
        self.ranked: dict[str, set[int]] = {}
        self.cascaded: set[str] = set()
        self.contenders: dict[str, Contenders] = {}
        self.suppressions: dict[str, Suppression | None] = {}

    def run(self, on_node: Callable[[int], None]) -> Evaluation:
        graph, nodes = self.graph, sorted(self.experiment.nodes)
        readers = Counter(name for index in nodes for name in graph.reads[index])
        for name in dict.fromkeys((*self.given, *self.wanted)):
            if graph.producer.get(name) not in self.experiment.nodes:
                self._record(name, self._get(name))
        for done, index in enumerate(nodes):
            on_node(done)
            self._step(index, readers)
            for name in graph.reads[index]:
                readers[name] -= 1
                if not readers[name]:
                    self.live.pop(name, None)
        return Evaluation(
            self.tensors, self.envelopes, self.facts, self.gaps, tuple(self.substituted), self.runs
        )

    def _step(self, index: int, readers: Mapping[str, int]) -> None:
        inputs = [self._read(index, name) for name in self.graph.reads[index]]
        if not all(inputs):
            return
        for name, lanes in self._compute(index, inputs).items():
            self._record(name, lanes)
            if readers[name] and name not in self.given:
                self.live[name] = lanes

    def _keep(self, value: Any) -> Any:
        return self.spill(value) if isinstance(value, np.ndarray) else value

    def _read(self, index: int, name: str) -> list[Any]:
        graph = self.graph
        tensor = None if name in self.given else graph.initializers.get(name)
        if tensor is not None and name == slices.weight_of(graph.nodes[index]):
            if weight := left_in_file(tensor, graph.weights_folder):
                return [weight]
        return self._get(name)

    def _get(self, name: str) -> list[Any]:
        if name in self.given:
            value = widen(self.given[name])
            own = self.question.handed_over and name in self.graph.producer
            return handed_over(self.formats, name, value, self._keep) if own else [value]
        if name in self.graph.initializers:
            tensor = self.graph.initializers[name]
            return [widen(weights.read_tensor(tensor, self.graph.weights_folder))]
        return self.live.get(name, [])

    def _compute(self, index: int, inputs: list[list[Any]]) -> dict[str, list[Any]]:
        graph = self.graph
        node, writes = graph.nodes[index], graph.writes[index]
        if index in graph.literals and node.attribute[0].name == "value":
            value = weights.read_tensor(node.attribute[0].t, graph.weights_folder)
            return {writes[0]: [widen(value)]}

        values = [lanes[0] for lanes in inputs]
        if self.question.narrow:
            values = [
                self._narrow_input(index, *pair)
                for pair in zip(graph.reads[index], values, strict=True)
            ]
            values = products.operands(self.formats, index, values)
        may_substitute = self.question.substitutes is None or node.name in self.question.substitutes
        try:
            results, kernel, substituted = self.interpreter.run_node(
                index, values, may_substitute=may_substitute
            )
        except NoResultError as error:
            self.gaps[node.name] = error.gap
            return {}
        if substituted:
            self.substituted.append(node.name)
        if index in graph.random:
            results = self.interpreter.first_draw(index, values, results)
        results = [widen(result) for result in results]
        if self.question.narrow:
            results = products.results(self.formats, index, values, results)
            formats = [self.formats.type_of(index, name) for name in writes]
            results = [_hold(*pair) for pair in zip(results, formats, strict=True)]

        results = [self._keep(result) for result in results]
        runs = [results]
        if self.question.rounded_runs and index not in graph.random:  # A new draw is no rounding.
            if any(bodies(node)):
                runs += self._runs_of_bodies(index, inputs)
            else:
                runs += perturbed_runs(self.formats, index, kernel, inputs, results, self._keep)
            self._follow_ties(index, inputs, runs)
        return {name: [run[i] for run in runs] for i, name in enumerate(writes)}

    def _runs_of_bodies(self, index: int, inputs: list[list[Any]]) -> list[list[Any]]:
        graph, kernels = self.graph, self.interpreter.kernels

        def run(node: onnx.NodeProto, given: Mapping[str, Any]) -> list[Any]:
            results = attempt(
                lambda values: kernels.run(node, values, graph.model, graph.types)[0],
                [given[name] for name in reads_of(node)],
                len(graph.writes[index]),
            )
            return [self._keep(result) for result in results]

        return runs_of_bodies(self.formats, index, self.interpreter.promoted(index), run, inputs)

    def _follow_ties(self, index: int, inputs: list[list[Any]], runs: list[list[Any]]) -> None:
        """Notes which results lie below a ranking, or below a tie that another tie can turn."""
        graph, pushed = self.graph, self.question.rounded_runs + 1
        node = graph.nodes[index]
        reads = [name for name in graph.reads[index] if not graph.is_derived(name)]
        counts = noise.rows_picked(node, runs[0]).union(*(self.ranked.get(n, ()) for n in reads))
        counts |= noise.rows_after_resizing(node, lane(inputs, 0), runs[0], counts)
        cascaded = not self.cascaded.isdisjoint(reads) or any(bodies(node))
        if (picks := picks_of(node)) in self.wanted and not cascaded:
            self._note_contenders(index, picks, inputs[0], runs[0][-1])
        if node.op_type == "NonMaxSuppression" and node.output[0] in self.wanted:
            self._note_suppression(index, inputs)
        if noise.decides(node, runs[0][0]):
            turned = ((lanes[0], run) for lanes in inputs for run in lanes[pushed:])
            cascaded = cascaded or not all(np.array_equal(*pair) for pair in turned)
        for name in graph.writes[index]:
            self.ranked[name] = counts
            if cascaded:
                self.cascaded.add(name)

    def _note_contenders(self, index: int, name: str, scores: list[Any], picks: Any) -> None:
        if all(is_wide_float(run) and run.shape == scores[0].shape for run in scores):
            node = self.graph.nodes[index]
            found = contenders_of(node, scores, picks, self._one_rounding(index, node.input[0]))
            self.contenders[name] = dataclasses.replace(found, scores=self._keep(found.scores))

    def _note_suppression(self, index: int, inputs: list[list[Any]]) -> None:
        """Below another decision, an engine may number the boxes in another way."""
        node, most = self.graph.nodes[index], self.question.rounded_runs + 1
        if any(len(lanes) > most for lanes in inputs):
            return
        if all(isinstance(run, np.ndarray) for lanes in inputs for run in lanes):
            runs = dict(zip(self.graph.reads[index], inputs, strict=True))
            rounding = self._one_rounding(index, node.input[1])
            self.suppressions[node.output[0]] = suppression_of(node, runs, rounding)

    def _one_rounding(self, index: int, name: str) -> float:
        """The most that one rounding moves this operand of a node, relative to its size."""
        return 2.0 ** -(self.formats.bits(index, name, self.question.rounding.results) + 1)

    def _narrow_input(self, index: int, name: str, value: Any) -> Any:
        element = self.formats.type_of(index, name)
        producer = self.graph.producer.get(name)
        constant = name in self.graph.initializers or producer in self.graph.literals
        if constant and element in LOW_FLOATS and is_wide_float(value):
            if element == self.graph.element_type(name) and name not in self.given:
                return value  # It was saved in this type.
            value = apply(precision.within_range, value, numpy_type(element))
        elif name in self.live and element == self.formats.type_of(self.graph.producer[name], name):
            return value  # Its producer has held it to this type already.
        return _hold(value, element)

    def _record(self, name: str, lanes: list[Any]) -> None:
        exact = lanes[0] if lanes else None
        if not isinstance(exact, np.ndarray):
            return
        trials, ranges = self.question.rounded_runs, self.question.ranges
        envelope = Envelope()
        if len(lanes) > 1 and (name in self.wanted or ranges):
            runs = [run if isinstance(run, np.ndarray) else None for run in lanes[1:]]
            envelope = summarise(
                exact,
                runs[:trials],
                runs[trials:],
                self.ranked.get(name, ()),
                cascaded=name in self.cascaded,
            )
        if name in self.wanted:
            self.deliver(name, exact)
            masks = {"calm": self._keep(envelope.calm), "flips": self._keep(envelope.flips)}
            self.envelopes[name] = dataclasses.replace(
                envelope,
                **masks,
                contenders=self.contenders.get(name),
                suppression=self.suppressions.get(name),
            )
            for run, value in zip(self.runs, lanes[1:], strict=False):
                run.update({name: value} if isinstance(value, np.ndarray) else {})
        few = exact.dtype.kind in "iu" and exact.ndim < 2 and exact.size <= _MOST_VALUES_IN_A_SHAPE
        peak = largest_magnitude(exact) if ranges and is_float(exact.dtype) else 0.0
        values = tuple(exact.reshape(-1).tolist()) if few else None
        has_nan = is_wide_float(exact) and np.isnan(exact.max(initial=0))
        nans = int(np.isnan(exact).sum()) if has_nan else 0
        dtype = name_of(exact.dtype)
        self.facts[name] = Fact(
            exact.shape, dtype, values, peak, envelope.bulk, nans, _typical(exact)
        )


def _typical(value: np.ndarray) -> float:
    if not is_wide_float(value) or not value.size:
        return 0.0
    sample = value.flat[:: value.size // _SAMPLED | 1]
    return float(np.abs(sample).mean(dtype=np.float64))


def _hold(value: Any, element: int) -> Any:
    if element in LOW_FLOATS and is_wide_float(value):
        return apply(through, value, numpy_type(element))
    return value
