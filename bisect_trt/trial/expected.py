"""The reference's view of one experiment: right values, and a verdict on any others."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto

from bisect_trt import thresholds
from bisect_trt.core.experiment import Experiment
from bisect_trt.errors import BisectError
from bisect_trt.graph import precision
from bisect_trt.graph.index import Graph
from bisect_trt.graph.offsets import added_constant
from bisect_trt.graph.types import LOW_FLOATS, is_standard, numpy_type
from bisect_trt.graph.weights import byte_size, read_tensor
from bisect_trt.numerics import noise
from bisect_trt.numerics.compare import ONE_ROUNDING, Comparison, Judge, Margin, State, compare
from bisect_trt.numerics.envelope import Envelope
from bisect_trt.numerics.evaluation import Evaluation, Fact, Question, Rounding, Tensors
from bisect_trt.numerics.offsets import offset_bits
from bisect_trt.numerics.rounding import MANTISSA_BITS, convert, is_float, largest_magnitude
from bisect_trt.numerics.suppression import picks_twice
from bisect_trt.trial.context import Context

_SMALL_ELEMENTS = 1 << 24
_FEW_ELEMENTS, _MANY_ELEMENTS = 256, 1 << 16
_FEW_NODES = 1500
_BORROWED_FROM_TIMES_SMALLER = 4
_ROUNDED_TYPES = LOW_FLOATS | {TensorProto.FLOAT, TensorProto.DOUBLE}
_OF_A_STRETCH = Margin(thresholds.STRETCH_FACTOR, thresholds.STRETCH_FACTOR)
_STRICT = Margin(*thresholds.STRICT_FACTORS, strict=True)
_TOO_CLOSE = Comparison(State.UNJUDGED, excess=1.0, reason="it is close to the threshold")
_NOT_MEASURED = Envelope()
_weight_peaks: WeakKeyDictionary[Graph, dict[str, float]] = WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Strict:
    """Outputs that are held more closely than usual, since something else points to a fault."""

    outputs: tuple[str, ...]
    judge: Judge | None = None  # The user's criterion, if rounding does not miss it.


class Expected:
    """What the reference gives for an experiment, and how far healthy rounding moves that."""

    def __init__(
        self,
        context: Context,
        experiment: Experiment,
        lender: Expected | None = None,
        strict: Strict | None = None,
        *,
        handed_over: bool = False,
    ) -> None:
        """`handed_over`: each output ends a stretch, and the feeds hold the engine's own values."""
        self.strict = strict
        self._handed_over = handed_over
        self._context, self._memory = context, context.options.memory
        self._experiment = experiment
        self._values: dict[str, np.ndarray] = {}
        self._envelopes: dict[str, tuple[int, Envelope]] = {}
        self._in_own_types: dict[frozenset[int], Mapping[str, np.ndarray]] = {}
        self.lender = lender  # The same model on another input.
        self._survey: Evaluation | None = None
        self._surveying, self._measuring = threading.Lock(), threading.Lock()

    @functools.cached_property
    def _rounding(self) -> Rounding:
        return self._context.rounding(self._context.graph, self._experiment.config)

    @property
    def survey(self) -> Evaluation:
        """One exact pass: the outputs, every tensor's facts, and what could not be computed."""
        with self._surveying:
            if self._survey is None:
                ranges = self.low_precision or bool(self._context.graph.quantizers)
                survey = self._context.reference(self._experiment, Question(ranges=ranges))
                self._check_memory(survey.facts)
                self._values.update(survey.tensors)
                self._survey = survey
            return self._survey

    @contextlib.contextmanager
    def meanwhile(
        self, *, envelope: bool = False, then: Sequence[Callable[[], object]] = ()
    ) -> Iterator[None]:
        """Has the reference work while the caller waits for a build, if memory allows.

        `then` is more of its work, of which the caller keeps the results.
        """
        over = threading.Event()

        def work() -> None:
            with contextlib.suppress(BisectError, OSError):  # Raised again on use.
                outputs = list(self.survey.tensors)
                if envelope and not over.is_set():
                    self._measure(outputs, self._runs[0])
                for job in then:
                    if not over.is_set():
                        job()

        if self._survey is None or envelope or then:
            sizes = [value.nbytes for value in self._experiment.feeds.values()]
            on_host = 0 if self._context.engine.gpu else max(sizes, default=0)
            if self._memory.holds_two_steps(on_host):
                threading.Thread(target=work, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    @property
    def facts(self) -> Mapping[str, Fact]:
        return self.survey.facts

    @functools.cached_property
    def low_precision(self) -> bool:
        graph, experiment = self._context.graph, self._experiment
        tensors = graph.written_by(experiment.nodes)
        return bool(experiment.config.precision) or any(
            graph.element_type(name) in LOW_FLOATS for name in tensors
        )

    @functools.cached_property
    def elements(self) -> int:
        return sum(math.prod(fact.shape) for fact in self.facts.values())

    @functools.cached_property
    def multiplications(self) -> int:
        """About how many its matrix products and convolutions make."""
        graph, count = self._context.graph, 0
        shapes = {name: tuple(tensor.dims) for name, tensor in graph.initializers.items()}
        shapes.update((name, fact.shape) for name, fact in self.facts.items())
        for node in (graph.nodes[index] for index in self._experiment.nodes):
            if node.op_type in noise.PRODUCTS and is_standard(node) and node.output[0] in shapes:
                terms = noise.terms_of(
                    node, [shapes.get(name, (1,)) for name in node.input if name]
                )
                count += terms * math.prod(shapes[node.output[0]])
        return count

    @functools.cached_property
    def markable_bytes(self) -> int:
        """How much one build may mark."""
        return self._memory.for_marks(self._largest(self.facts))

    @functools.cached_property
    def formats(self) -> dict[int, np.dtype]:
        """The nodes that compute in a 16-bit type, in order."""
        return precision.low_nodes(self._context.graph, self._experiment)

    def must_mark(self, names: Iterable[str]) -> None:
        """Stops the run if the user's limit has no room for these, since fewer would see less."""
        self._check_memory(self.facts, names)

    def peak(self, name: str) -> float:
        """The largest finite magnitude, in a model of low precision."""
        graph = self._context.graph
        if name not in graph.initializers:
            return self.facts[name].peak if name in self.facts else 0.0
        peaks, tensor = _weight_peaks.setdefault(graph, {}), graph.initializers[name]
        if name not in peaks and tensor.data_type == TensorProto.FLOAT:
            peaks[name] = largest_magnitude(read_tensor(tensor, graph.weights_folder))
        return peaks.get(name, 0.0)

    def values(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """The right values, in FP32 or better. Those that cannot be computed are left out."""
        wanted = [name for name in names if name in self.facts]
        missing = [name for name in wanted if name not in self._values]
        if missing:
            if self.elements <= _SMALL_ELEMENTS:
                missing = [name for name in self.facts if name not in self._values]
            found = self.ask(missing, Question(), start_from=self._values).tensors
            if sum(value.nbytes for value in self._values.values()) > self._memory.mapped:
                self._values = {n: self._values[n] for n in wanted if n in self._values}
            self._values.update(found)
        return {name: self._values[name] for name in wanted}

    def judge(
        self, tensors: Mapping[str, np.ndarray], *, thorough: bool = True, refine: bool = True
    ) -> dict[str, Comparison]:
        """The envelope is computed only for tensors that need one, and refined for close calls.

        Without `refine`, a call that would need that is left unjudged.
        """
        expected = self.values(tensors)
        unknown = Comparison(State.UNJUDGED, reason="the reference cannot compute it")
        results = dict.fromkeys(tensors, unknown)
        held_to: dict[str, Envelope] = {}

        def decide(names: Iterable[str]) -> None:
            for name in names:
                envelope = self._envelopes.get(name, (0, _NOT_MEASURED))[1]
                if held_to.get(name) is not envelope:
                    held_to[name], actual = envelope, self.in_order({name: tensors[name]})[name]
                    results[name] = self._compare(name, expected[name], actual, envelope)

        def is_close(name: str) -> bool:
            found, value = results[name], expected[name]
            if found.local and (thorough or found.part):
                return found.excess < thresholds.CLOSE_CALL_IN_PLACES
            # Two runs measure the noise of a large float tensor well enough.
            few = self.cheap or value.size < _FEW_ELEMENTS
            close = found.excess < thresholds.CLOSE_CALL and few
            return thorough and (close or not is_float(value.dtype))

        decide(expected)  # Most tensors are within a single rounding, and need no envelope.
        first, second = self._runs
        if self.lender:
            self._clear_by_borrowed_envelopes(expected, tensors, results)
        gross = [name for name in expected if _is_gross(results[name], expected[name])]
        decide(self._measure(gross, thresholds.ROUNDED_RUNS_IF_LARGE[0]))
        settled = {name for name in gross if _is_beyond_doubt(results[name])}
        decide(self._measure([n for n in expected if results[n].wrong and n not in settled], first))
        close = [name for name in expected if results[name].wrong and is_close(name)]
        if refine:
            decide(self._measure(close, second))
            return results
        return {**results, **dict.fromkeys(self._with_fewer_runs(close, second), _TOO_CLOSE)}

    def in_order(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Puts ranked rows in the reference's order, as far as rounding could have moved them."""
        ordered = dict(tensors)
        for name in tensors.keys() & self._envelopes:
            envelope = self._envelopes[name][1]
            if envelope.ranking is None or self._is_no_suppression(name, tensors[name]):
                continue
            right = self.values([name])[name]
            if envelope.contenders is None or envelope.contenders.allow(right, tensors[name]):
                ordered[name] = envelope.ranking.in_order(right, tensors[name])
        return ordered

    def held_to(self, strict: Strict | None) -> Expected:
        """A copy that judges by `strict`, and shares all that has been computed."""
        other = copy.copy(self)
        other.strict = strict
        return other

    def take_right_values(self, other: Expected) -> None:
        """Reuses the exact values of an experiment that differs only in its nodes' types."""
        self._survey, self._values = other._survey, dict(other._values)

    def rounding_misses(self, judge: Judge) -> bool:
        """Whether a rounded run of the reference fails the user's criterion."""
        right = self.values(self._experiment.outputs)
        runs = self.ask(right, Question(self._runs[0], keep_runs=True)).runs
        ordered = (pair for run in runs for pair in self.in_order(run).items())
        return not all(judge(name, right[name], value) for name, value in ordered)

    @functools.cached_property
    def summed_rounding(self) -> float:
        """The relative rounding errors of all nodes that give a float, summed as random errors."""
        graph, squares = self._context.graph, 0.0
        for index in self._experiment.nodes - graph.derived:
            op_type, made = graph.nodes[index].op_type, graph.writes[index][0]
            if op_type not in noise.EXACT_OPS and graph.element_type(made) in _ROUNDED_TYPES:
                probed = self._rounding.results if op_type in noise.ORDINARY_OPS else 0
                bits = self.bits(made, probed or self._rounding.operands)
                roundings = 2 if op_type in noise.PRODUCTS else 1
                squares += (ONE_ROUNDING * 2.0**-bits) ** 2 * roundings
        return math.sqrt(squares)

    def in_own_types(self, widened: frozenset[int]) -> Mapping[str, np.ndarray]:
        """The outputs when every node but these is held to its own type, range and all."""
        if widened not in self._in_own_types:
            wider = dataclasses.replace(
                self._experiment, widened=self._experiment.widened | widened
            )
            self._in_own_types[widened] = self._context.reference(
                wider, Question(narrow=True)
            ).tensors
        return self._in_own_types[widened]

    def between(
        self, name: str, one: np.ndarray, other: np.ndarray, noise: float = 0.0
    ) -> Comparison:
        """Compares two values of a tensor, allowing `noise` or else a single rounding."""
        wide = convert(one, np.float32) if one.itemsize < 4 and is_float(one.dtype) else one
        return compare(
            wide, other, self.bits(name), Envelope(noise, thresholds.WORST_OVER_BULK * noise)
        )

    def ask(
        self,
        names: Iterable[str],
        question: Question,
        start_from: Mapping[str, np.ndarray] | None = None,
    ) -> Evaluation:
        """Computes just `names`, taking `start_from` in place of those tensors."""
        graph, experiment = self._context.graph, self._experiment
        outputs = tuple(names)
        given = {**experiment.feeds, **experiment.constants, **(start_from or {})}
        nodes = frozenset(graph.ancestors(outputs, stop=given))
        feeds = {name: given[name] for name in (*graph.read_by(nodes), *outputs) if name in given}
        part = dataclasses.replace(
            experiment, nodes=nodes, outputs=outputs, feeds=feeds, constants={}
        )
        return self._context.reference(part, self._asked(question))

    def bits(self, tensor: str, probed: int = 0) -> int:
        """How many mantissa bits the candidate keeps of this tensor: the least, or as probed."""
        element = self._context.graph.element_type(tensor)
        own = numpy_type(element).name if element in LOW_FLOATS else ""
        lowered = {"fp16": "float16", "bf16": "bfloat16"}.get(self._experiment.config.coarsest, "")
        bits = [MANTISSA_BITS[name] for name in (own, lowered) if name]
        return min(max(self._context.engine.float32_bits, probed), *bits, 23)

    def offset_bits(self, name: str, right: np.ndarray) -> int:
        """How many bits of a tensor go to an offset, and so hide an error in the rest."""
        graph = self._context.graph
        added = added_constant(graph, graph.producer[name]) if name in graph.producer else None
        return offset_bits(right, added)

    def _largest(self, facts: Mapping[str, Fact]) -> int:
        weights = self._context.graph.initializers
        return max((fact.size for name, fact in facts.items() if name not in weights), default=0)

    def _check_memory(self, facts: Mapping[str, Fact], marks: Iterable[str] = ()) -> None:
        if self._memory.given:
            graph = self._context.graph
            read = graph.initializers.keys() & graph.read_by(self._experiment.nodes)
            weights = sum(byte_size(graph.initializers[name]) for name in read)
            marked = sum(facts[name].size for name in marks)
            self._memory.check(self._largest(facts), weights, marked)

    def _compare(
        self, name: str, right: np.ndarray, actual: np.ndarray, envelope: Envelope
    ) -> Comparison:
        if self._is_no_suppression(name, actual):
            return compare(right, actual, self.bits(name))
        fine = self.bits(name, self._rounding.results)
        if self.strict is None or name not in self.strict.outputs:
            margin = _OF_A_STRETCH if self._handed_over else Margin()
            # Only what a product gave has been rounded coarsely, and not an offset added to it.
            offset = self.offset_bits(name, right) if fine > self.bits(name) else 0
            bits = min(self.bits(name) + offset, fine)
            return compare(right, actual, bits, envelope, margin, fine)
        found = compare(right, actual, fine, envelope, _STRICT)
        if self.strict.judge and not found.wrong and not self.strict.judge(name, right, actual):
            state = State.VALUES if right.shape == actual.shape else State.SHAPE
            return dataclasses.replace(found, state=state, excess=1.0)
        return found

    def _is_no_suppression(self, name: str, actual: np.ndarray) -> bool:
        """Whether NonMaxSuppression gave boxes that no tie can explain."""
        graph, envelope = self._context.graph, self._envelopes.get(name, (0, _NOT_MEASURED))[1]
        if envelope.suppression and not envelope.suppression.allows(actual):
            return True
        return name in graph.producer and picks_twice(graph.nodes[graph.producer[name]], actual)

    def _asked(self, question: Question) -> Question:
        return dataclasses.replace(
            question,
            rounding=self._rounding,
            handed_over=self._handed_over and bool(question.rounded_runs),
        )

    def _clear_by_borrowed_envelopes(
        self, expected: Tensors, tensors: Tensors, results: dict[str, Comparison]
    ) -> None:
        """Replaces each result that the lender's envelope shows to be well within rounding."""
        for name in expected:
            if results[name].state is State.VALUES and (lent := self._borrowed(name)):
                found = self._compare(name, expected[name], tensors[name], lent)
                if found.right and found.excess < thresholds.BORROWED_EXCESS:
                    results[name] = found

    def _borrowed(self, name: str) -> Envelope | None:
        """Relative noise hardly depends on the input, so one that is known or cheap can stand in.

        It only ever clears a tensor that lies well inside it.
        """
        lender = self.lender
        if lender is None or self.cheap or name in self._envelopes or name not in lender.facts:
            return None
        if lender.elements * _BORROWED_FROM_TIMES_SMALLER <= self.elements:
            lender._measure([name], lender._runs[0])
        envelope = lender._envelopes.get(name, (0, None))[1]
        return envelope and Envelope(envelope.bulk, envelope.worst)

    @property
    def cheap(self) -> bool:
        """Whether the model is small enough for the reference to run it many times."""
        return self.elements <= _SMALL_ELEMENTS and len(self._experiment.nodes) <= _FEW_NODES

    @property
    def _runs(self) -> tuple[int, int]:
        """How many rounded runs measure a first envelope, and how many settle a close call."""
        return thresholds.ROUNDED_RUNS if self.cheap else thresholds.ROUNDED_RUNS_IF_LARGE

    def _with_fewer_runs(self, names: list[str], runs: int) -> list[str]:
        return [name for name in names if self._envelopes.get(name, (0,))[0] < runs]

    def _measure(self, names: list[str], runs: int) -> list[str]:
        """Sees to it that each tensor has an envelope from this many runs. Returns `names`."""
        if not names:
            return names
        graph, experiment = self._context.graph, self._experiment
        with self._measuring:
            if new := self._with_fewer_runs(names, runs):
                given = {*experiment.feeds, *experiment.constants}
                producers = {graph.producer.get(name, -1) for name in new} & experiment.nodes
                nodes = producers | graph.ancestors(graph.read_by(producers), stop=given)
                part = dataclasses.replace(experiment, nodes=frozenset(nodes), outputs=tuple(new))
                envelopes = self._context.reference(part, self._asked(Question(runs))).envelopes
                self._envelopes.update((name, (runs, envelopes[name])) for name in envelopes)
        return names


def _is_gross(found: Comparison, right: np.ndarray) -> bool:
    """Whether a large float tensor is so far off that the fewest rounded runs may settle it."""
    is_large = is_float(right.dtype) and right.size >= _MANY_ELEMENTS
    return is_large and found.state is State.VALUES and found.error > thresholds.RUINOUS_ERROR


def _is_beyond_doubt(found: Comparison) -> bool:
    return found.wrong and not found.local and found.error > thresholds.BEYOND_DOUBT * found.reach
