"""The reference's view of one experiment: right values, and a verdict on any others."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from bisect_trt import thresholds
from bisect_trt.errors import BisectError
from bisect_trt.experiment import Experiment
from bisect_trt.graph import precision
from bisect_trt.graph.types import LOW_FLOATS, numpy_type
from bisect_trt.graph.weights import read_tensor
from bisect_trt.numerics.compare import Comparison, State, compare
from bisect_trt.numerics.envelope import Envelope
from bisect_trt.numerics.evaluation import Evaluation, Fact, Question
from bisect_trt.numerics.rounding import MANTISSA_BITS, convert, is_float, largest_magnitude
from bisect_trt.trial.context import Context

_SMALL_ELEMENTS = 1 << 24
_FEW_ELEMENTS = 256
_FEW_NODES = 1500
_KEPT_BYTES = 1 << 31
_BORROWED_FROM_TIMES_SMALLER = 4


class Expected:
    """What the reference gives for an experiment, and how far healthy rounding moves that."""

    def __init__(
        self, context: Context, experiment: Experiment, lender: Expected | None = None
    ) -> None:
        self._context = context
        self._experiment = experiment
        self._values: dict[str, np.ndarray] = {}
        self._envelopes: dict[str, tuple[int, Envelope]] = {}
        self._weight_peaks: dict[str, float] = {}
        self._strict: dict[frozenset[int], Mapping[str, np.ndarray]] = {}
        self.lender = lender  # The same model on another input.
        self._survey: Evaluation | None = None
        self._surveying, self._measuring = threading.Lock(), threading.Lock()

    @property
    def survey(self) -> Evaluation:
        """One exact pass: the outputs, every tensor's facts, and what could not be computed."""
        with self._surveying:
            if self._survey is None:
                ranges = self.low_precision or bool(self._context.graph.quantizers)
                self._survey = self._context.reference(self._experiment, Question(ranges=ranges))
                self._values.update(self._survey.tensors)
            return self._survey

    @contextlib.contextmanager
    def meanwhile(self, envelope: bool = False) -> Iterator[None]:
        """Has the reference work while the caller waits for a build, in another process."""
        over = threading.Event()

        def work() -> None:
            with contextlib.suppress(BisectError, OSError):  # Raised again on use.
                outputs = list(self.survey.tensors)
                if envelope and not over.is_set():
                    self._measure(outputs, self._runs[0])

        if self._survey is None:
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
    def formats(self) -> dict[int, np.dtype]:
        """The nodes that compute in a 16-bit type, in order."""
        graph = self._context.graph
        retyped = precision.node_types(graph, self._experiment)
        elements = {
            index: retyped.get(graph.nodes[index].name)
            or graph.element_type(graph.writes[index][0])
            for index in sorted(self._experiment.nodes - graph.literals)
            if graph.writes[index]
        }
        return {i: numpy_type(element) for i, element in elements.items() if element in LOW_FLOATS}

    def peak(self, name: str) -> float:
        """The largest finite magnitude, in a model of low precision."""
        graph = self._context.graph
        if name not in graph.initializers:
            return self.facts[name].peak if name in self.facts else 0.0
        if name not in self._weight_peaks:
            value = read_tensor(graph.initializers[name], graph.weights_folder)
            self._weight_peaks[name] = (
                largest_magnitude(value) if value.dtype == np.float32 else 0.0
            )
        return self._weight_peaks[name]

    def values(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """In FP32 or better. A tensor that the reference cannot compute is left out."""
        wanted = [name for name in names if name in self.facts]
        missing = [name for name in wanted if name not in self._values]
        if missing:
            if self.elements <= _SMALL_ELEMENTS:
                missing = [name for name in self.facts if name not in self._values]
            found = self.ask(missing, Question(), start_from=self._values).tensors
            if sum(value.nbytes for value in self._values.values()) > _KEPT_BYTES:
                self._values = {n: self._values[n] for n in wanted if n in self._values}
            self._values.update(found)
        return {name: self._values[name] for name in wanted}

    def judge(
        self, tensors: Mapping[str, np.ndarray], thorough: bool = True
    ) -> dict[str, Comparison]:
        """The envelope is computed only for tensors that need one, and refined for close calls."""
        expected = self.values(tensors)
        unknown = Comparison(State.UNJUDGED, reason="the reference cannot compute it")
        results = dict.fromkeys(tensors, unknown)

        def decide(names: Iterable[str]) -> None:
            for name in names:
                envelope = self._envelopes.get(name, (0, Envelope()))[1]
                results[name] = compare(expected[name], tensors[name], self.bits(name), envelope)

        decide(expected)
        first, second = self._runs
        for name in expected if self.lender else ():
            if results[name].state is State.VALUES and (lent := self._borrowed(name)):
                found = compare(expected[name], tensors[name], self.bits(name), lent)
                if found.right and found.excess < thresholds.BORROWED_EXCESS:
                    results[name] = found
        decide(self._measure([name for name in expected if results[name].wrong], first))
        if thorough:
            # Two runs measure the noise of a large float tensor well enough.
            close = [
                name
                for name, value in expected.items()
                if results[name].wrong
                and (results[name].excess < thresholds.CLOSE_CALL or not is_float(value.dtype))
                and (self.cheap or value.size < _FEW_ELEMENTS or not is_float(value.dtype))
            ]
            decide(self._measure(close, second))
        return results

    def held_strictly(self, widened: frozenset[int]) -> Mapping[str, np.ndarray]:
        """The outputs when every node but these is held to its own type, range and all."""
        if widened not in self._strict:
            wider = dataclasses.replace(
                self._experiment, widened=self._experiment.widened | widened
            )
            self._strict[widened] = self._context.reference(wider, Question(narrow=True)).tensors
        return self._strict[widened]

    def between(
        self, name: str, one: np.ndarray, other: np.ndarray, noise: float = 0.0
    ) -> Comparison:
        """With no envelope of its own: held to `noise`, or else to a single rounding."""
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
        return self._context.reference(part, question)

    def bits(self, tensor: str) -> int:
        """Of mantissa, that the candidate keeps of this tensor."""
        element = self._context.graph.element_type(tensor)
        own = numpy_type(element).name if element in LOW_FLOATS else ""
        lowered = {"fp16": "float16", "bf16": "bfloat16"}.get(self._experiment.config.coarsest, "")
        bits = [MANTISSA_BITS[name] for name in (own, lowered) if name]
        return min(self._context.engine.float32_bits, *bits, 23)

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
        return self.elements <= _SMALL_ELEMENTS and len(self._experiment.nodes) <= _FEW_NODES

    @property
    def _runs(self) -> tuple[int, int]:
        """For a first envelope, and for a close call."""
        return thresholds.ROUNDED_RUNS if self.cheap else thresholds.ROUNDED_RUNS_IF_LARGE

    def _measure(self, names: list[str], runs: int) -> list[str]:
        if not names:
            return names
        graph, experiment = self._context.graph, self._experiment
        with self._measuring:
            if new := [name for name in names if self._envelopes.get(name, (0,))[0] < runs]:
                given = {*experiment.feeds, *experiment.constants}
                producers = {graph.producer.get(name, -1) for name in new} & experiment.nodes
                nodes = producers | graph.ancestors(graph.read_by(producers), stop=given)
                part = dataclasses.replace(experiment, nodes=frozenset(nodes), outputs=tuple(new))
                envelopes = self._context.reference(part, Question(runs)).envelopes
                self._envelopes.update((name, (runs, envelopes[name])) for name in envelopes)
        return names
