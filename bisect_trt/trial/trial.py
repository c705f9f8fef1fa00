"""An experiment together with its truth. A cut or a splice of a trial is again a trial."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bisect_trt.core.experiment import Experiment, Outcome, Status
from bisect_trt.graph.types import fixed_shape, infer_types, numpy_type
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.rounding import convert, is_float
from bisect_trt.numerics.symptom import Match, Symptom, WrongTensor
from bisect_trt.thresholds import NOTABLE_ERROR, STRAYING_SHARE
from bisect_trt.trial.context import Context
from bisect_trt.trial.expected import Expected, Strict
from bisect_trt.trial.repeats import Repeats
from bisect_trt.trial.spans import Spans

_MANY_NODES = 200  # The envelope of fewer is quick, and often not needed.


@dataclass(frozen=True, eq=False)
class Observation:
    """What one experiment showed."""

    outcome: Outcome
    tensors: Mapping[str, np.ndarray]  # The trial's outputs, ranked rows in order, and any marks.
    comparisons: Mapping[str, Comparison]  # The outputs only.
    symptom: Symptom

    @property
    def summary(self) -> str:
        if not self.symptom:
            if not self.comparisons:
                return ""
            right = all(found.right for found in self.comparisons.values())
            return "right" if right else "beyond judging"
        name, wrong = max(self.symptom.wrong.items(), key=lambda item: item[1].comparison.error)
        found = wrong.comparison
        size = f"off by {found.error:.2g}" if found.state is State.VALUES else found.state.value
        return f"wrong: {name}, {size}"

    @property
    def severity(self) -> tuple[bool, float]:
        return bool(self.symptom), max((c.excess for c in self.comparisons.values()), default=0.0)

    @property
    def doubtful(self) -> dict[str, Comparison]:
        """The outputs that are far off or beyond judging, even if not wrong. The worst is first."""
        worst = sorted(self.comparisons.items(), key=lambda item: -item[1].error)
        return {n: c for n, c in worst if c.error > NOTABLE_ERROR or c.state is State.UNJUDGED}

    def match(self, symptom: Symptom) -> Match:
        """The gate that every search passes: is this still the same failure?"""
        if self.outcome.status is not Status.RAN:
            return Match.BROKEN
        return symptom.match(self.tensors, self.comparisons)

    def each(self, symptom: Symptom) -> dict[str, Match]:
        """As `match`, but for each output of the symptom."""
        return symptom.each(self.tensors, self.comparisons)


class Trial:
    """An experiment with all that it takes to judge it. A cut or a splice of one is another."""

    def __init__(
        self,
        context: Context,
        experiment: Experiment,
        spans: Spans | None = None,
        repeats: Repeats = Repeats(),  # noqa: B008
        expected: Expected | None = None,
    ) -> None:
        self.context, self.experiment, self.repeats = context, experiment, repeats
        self.graph, self.engine, self.listener = context.graph, context.engine, context.listener
        self.spans = spans or Spans()
        self.expected = expected or Expected(context, experiment)
        self.nodes, self.outputs = experiment.nodes, experiment.outputs
        self.given = {*experiment.feeds, *experiment.constants}

    def but(self, lender: Expected | None = None, **changes: Any) -> Trial:
        """A copy with changes to its experiment. `lender` has envelopes that it may borrow."""
        experiment = dataclasses.replace(self.experiment, **changes)
        same_for_reference = changes.keys() <= {"form", "specialized", "engine_file"}
        strict = self.expected.strict
        expected = (
            self.expected
            if same_for_reference
            else Expected(self.context, experiment, lender, strict)
        )
        only_types = "widened" in changes and changes.keys() <= {"widened", "outputs"}
        if only_types and experiment.outputs == self.outputs:
            expected.take_right_values(self.expected)
        return Trial(self.context, experiment, self.spans, self.repeats, expected)

    def held_to(self, strict: Strict | None) -> Trial:
        """The same trial, judged more strictly. Its splices stay strict, and its cuts do not."""
        expected = (
            self.expected if strict is self.expected.strict else self.expected.held_to(strict)
        )
        return Trial(self.context, self.experiment, self.spans, self.repeats, expected)

    def repeating(self, repeats: Repeats) -> Trial:
        return Trial(self.context, self.experiment, self.spans, repeats, self.expected)

    def names(self, nodes: Iterable[int]) -> list[str]:
        return [self.graph.nodes[index].name for index in sorted(nodes)]

    def suspect(self, nodes: Iterable[int]) -> None:
        self.listener.suspects(self.names(nodes))

    def attempt(self, marks: Iterable[str] = (), **changes: Any) -> Outcome:
        """One answer from the candidate, not yet judged."""
        experiment, spliced = self._experiment_for(marks, changes)
        outcome = Outcome(Status.RAN) if experiment is None else self.context.oracle(experiment)
        first, *others = ({**each, **spliced} for each in (outcome.tensors, *outcome.others))
        return dataclasses.replace(outcome, tensors=first, others=tuple(others))

    def begin(self) -> bool:
        """Says that the plain attempt comes next. True if it is now made in the background."""
        experiment = self.asked()
        return experiment is not None and self.context.oracle.begin(experiment)

    def asked(self, marks: Iterable[str] = (), **changes: Any) -> Experiment | None:
        """What `attempt` would put to the oracle."""
        return self._experiment_for(marks, changes)[0]

    def prefetch(self, likely: Iterable[Experiment | None]) -> None:
        """What may come next, for spare workers. A generator is run only if there are any."""
        self.context.oracle.prefetch(filter(None, likely))

    def observe(self, marks: Iterable[str] = (), **changes: Any) -> Observation:
        """Builds, runs and judges. A flaky engine runs until wrong, or right often enough."""
        marks = tuple(marks)
        outputs = changes.get("outputs", self.outputs)
        bursts = self.repeats.bursts(self.engine.repeat_seconds)
        self.listener.saw("")
        for build, burst in itertools.product(range(self.repeats.builds), bursts):
            with self._while_building():
                outcome = self.attempt(marks, **{"build_repeat": build, **burst, **changes})
            observation = max(self.judge_runs(outcome, outputs), key=lambda each: each.severity)
            if observation.symptom or outcome.status is not Status.RAN:
                break
        self.listener.saw(observation.summary)
        return observation

    def _while_building(self) -> contextlib.AbstractContextManager[None]:
        """In 16 bits, the outputs of many nodes nearly always turn out to need their envelope."""
        if not self.engine.gpu:
            return contextlib.nullcontext()
        is_deep = len(self.nodes) >= _MANY_NODES
        return self.expected.meanwhile(envelope=is_deep and self.expected.low_precision)

    def judge(
        self, outcome: Outcome, outputs: Collection[str] | None = None, *, refine: bool = True
    ) -> Observation:
        """Compares the outputs of one run with the reference. The wrong ones are the symptom."""
        names = self.outputs if outputs is None else outputs
        actual = {name: outcome.tensors[name] for name in names if name in outcome.tensors}
        ran = outcome.status is Status.RAN
        comparisons = self.expected.judge(actual, refine=refine) if ran else {}
        expected = self.expected.values(comparisons) if comparisons else {}
        actual = self.expected.in_order(actual)
        wrong = {
            name: WrongTensor(expected[name], actual[name], found)
            for name, found in comparisons.items()
            if found.wrong
        }
        return Observation(outcome, {**outcome.tensors, **actual}, comparisons, Symptom(wrong))

    def judge_runs(
        self, outcome: Outcome, outputs: Collection[str] | None = None
    ) -> list[Observation]:
        """Judges each different run. One far from the best run is wrong, even in the envelope."""
        # On a large model, one plainly wrong run spares the others a finer envelope.
        seen = []
        if outcome.others and not self.expected.cheap:
            seen = [self.judge(result, outputs, refine=False) for result in outcome.results]
        if not any(each.symptom for each in seen):
            seen = [self.judge(result, outputs) for result in outcome.results]
        best = min(seen, key=lambda each: each.severity)
        return [
            each if each is best or each.symptom else self._against_best_run(best, each)
            for each in seen
        ]

    def _against_best_run(self, best: Observation, observed: Observation) -> Observation:
        comparisons, wrong = dict(observed.comparisons), {}
        for name, found in observed.comparisons.items():
            value = observed.tensors[name]
            if found.right and is_float(value.dtype):
                apart = self.expected.between(name, best.tensors[name], value)
                clear = self.repeats.runs_differ or apart.error > STRAYING_SHARE * found.reach
                if apart.wrong and clear:
                    found = dataclasses.replace(found, state=State.VALUES, excess=apart.excess)
                    comparisons[name] = found
                    wrong[name] = WrongTensor(self.expected.values([name])[name], value, found)
        return dataclasses.replace(observed, comparisons=comparisons, symptom=Symptom(wrong))

    def replay(self, values: Mapping[str, np.ndarray], also: Iterable[str] = ()) -> Observation:
        """What the reference makes of these values, with no engine involved."""
        graph, wanted = self.graph, dict.fromkeys([*self.outputs, *also])
        needed = graph.ancestors(wanted, {*self.given, *values})
        changed = graph.descendants(r for name in values for r in graph.consumers.get(name, ()))
        # What these values cannot reach is right as it was, and is not computed again.
        unchanged = needed - changed - graph.literals
        border = [
            name
            for name in graph.read_by(needed & changed)
            if graph.producer.get(name) in unchanged and name not in self.given
        ]
        result = self.expected.ask(wanted, Question(), {**self.expected.values(border), **values})
        return self.judge(Outcome(Status.RAN, result.tensors))

    def cut(
        self,
        core: Collection[int],
        keep: Iterable[str] = (),
        apart: Collection[str] = (),
        *,
        untied: bool = False,
    ) -> Trial | None:
        """These nodes alone, on right values. The tensors in `apart` are fed, and output too.

        The outputs are the loose ends, and those of `keep` that the nodes make. An `untied` cut
        may end at a quantise pair, and feed one pair in place of another.
        """
        graph = self.graph
        nodes = self._with_support(self._without_loose_pairs(core, untied=untied), untied=untied)
        handed = set(apart)
        inner = {
            name
            for name in graph.read_by(nodes)
            if graph.producer.get(name) in nodes
            and name not in self.given
            and not (name in handed and graph.can_mark(name) and self._is_known(name))
        }
        kept = set(keep)
        outputs = []
        for index in sorted(nodes.intersection(core) - graph.literals):
            names = graph.writes[index]
            used = [n for n in names if graph.consumers.get(n) or n in self.outputs] or names
            outputs += [name for name in used if name in kept or name not in inner]
        if not outputs:
            return None
        sources = [
            n for n in graph.read_by(nodes) if n not in inner and n not in graph.initializers
        ]
        cut = self._fed(frozenset(nodes), tuple(outputs), sources)
        return cut and cut.held_to(None)

    def splice(self, tensors: Iterable[str], drop: Collection[int] | None = None) -> Trial | None:
        """The trial with right values for `tensors`, less whatever only fed them.

        Given `drop`, just those nodes go: a parser also reads nodes that no output needs.
        """
        graph = self.graph
        stop = {*self.given, *tensors}
        live = graph.ancestors(self.outputs, stop) if drop is None else self.nodes - set(drop)
        names = dict.fromkeys([*graph.read_by(live), *self.outputs])
        return self._fed(frozenset(live), self.outputs, [name for name in names if name in stop])

    def leaving(self, nodes: Collection[int]) -> list[str]:
        """The tensors by which these nodes reach the rest of the trial."""
        graph = self.graph
        return [
            name
            for name in graph.written_by(set(nodes) - graph.literals)
            if name in self.outputs
            or any(r in self.nodes and r not in nodes for r in graph.consumers.get(name, ()))
        ]

    def as_fed(self, name: str, value: np.ndarray) -> np.ndarray:
        element = self.graph.element_type(name)
        return convert(value, numpy_type(element)) if element else value

    def _experiment_for(
        self, marks: Iterable[str], changes: Mapping[str, Any]
    ) -> tuple[Experiment | None, dict[str, np.ndarray]]:
        """The experiment for the oracle, and the outputs that are spliced in and so not asked."""
        experiment = dataclasses.replace(self.experiment, **changes)
        spliced = {
            name: experiment.feeds[name]
            for name in experiment.outputs
            if name in experiment.feeds and name in self.graph.producer
            if self.graph.producer[name] not in experiment.nodes
        }
        outputs = tuple(dict.fromkeys(n for n in (*experiment.outputs, *marks) if n not in spliced))
        if not outputs:
            return None, spliced
        if "outputs" in changes:
            nodes = self.graph.ancestors(outputs, stop=self.given)
            experiment = dataclasses.replace(experiment, nodes=frozenset(nodes))
        if spliced or "outputs" in changes:
            used = {*self.graph.read_by(experiment.nodes), *outputs}
            feeds = {name: value for name, value in experiment.feeds.items() if name in used}
            experiment = dataclasses.replace(experiment, feeds=feeds)
        return dataclasses.replace(experiment, outputs=outputs), spliced

    def _fed(
        self, nodes: frozenset[int], outputs: tuple[str, ...], sources: list[str]
    ) -> Trial | None:
        graph, base = self.graph, self.experiment
        values = self._values_to_feed([name for name in sources if name not in self.given])
        values.update({**base.feeds, **base.constants})
        if any(name not in values for name in sources):
            return None
        baked = {
            name
            for name in sources
            if name in base.constants
            or (graph.is_derived(name) and name not in outputs and not self._varies(name))
        }
        feeds = {name: values[name] for name in sources if name not in baked}
        spans = {name: self.spans.of(name, value) for name, value in feeds.items()}
        profiles = tuple(
            {name: span for name in feeds if (span := spans[name][position])}
            for position in range(len(base.profiles))
        )
        constants = {name: values[name] for name in sources if name in baked}
        return self.but(
            nodes=nodes, outputs=outputs, feeds=feeds, constants=constants, profiles=profiles
        )

    def _values_to_feed(self, names: list[str]) -> dict[str, np.ndarray]:
        """A build needs only shapes, and these may be known where the reference has no values."""
        graph, blank = self.graph, self.experiment.build_only
        exact = [n for n in names if not blank or graph.is_derived(n) or self._has_few_values(n)]
        values = {n: self.as_fed(n, v) for n, v in self.expected.values(exact).items()}
        if blank:
            for name in names:
                if name not in values and (shape := self._shape(name)) is not None:
                    element = graph.element_type(name)
                    dtype = numpy_type(element) if element else np.dtype(np.float32)
                    values[name] = np.broadcast_to(np.zeros((), dtype), shape)
        return values

    def _is_known(self, name: str) -> bool:
        by_shape = self.experiment.build_only and not self.graph.is_derived(name)
        return name in self.expected.facts or (by_shape and self._shape(name) is not None)

    def _has_few_values(self, name: str) -> bool:
        return name in self.expected.facts and self.expected.facts[name].values is not None

    def _shape(self, name: str) -> tuple[int, ...] | None:
        if name in self.expected.facts:
            return self.expected.facts[name].shape
        return self._inferred_shapes.get(name)

    @functools.cached_property
    def _inferred_shapes(self) -> dict[str, tuple[int, ...] | None]:
        shapes = {name: value.shape for name, value in self.experiment.feeds.items()}
        types = infer_types(self.graph.model, self.graph.nodes, shapes)
        return {name: fixed_shape(value_type) for name, value_type in types.items()}

    def _varies(self, name: str) -> bool:
        return self.spans.varies(name, self.expected.facts.get(name))

    def _with_support(self, core: Collection[int], *, untied: bool) -> set[int]:
        """Adds the producer of every tensor that can be neither fed nor baked in."""
        graph = self.graph
        nodes, pending = set(core), list(core)
        while pending:
            reader = pending.pop()
            for name in graph.reads[reader]:
                producer = graph.producer.get(name)
                if producer is None or producer in nodes or name in self.given:
                    continue
                fixed = not (graph.is_derived(name) and self._varies(name))
                between_pairs = producer in graph.dequantizers and reader in graph.quantizers
                can_cut = graph.can_cut(name) or (untied and between_pairs)
                if producer in graph.literals or not (self._is_known(name) and fixed and can_cut):
                    nodes.add(producer)
                    pending.append(producer)
        return nodes

    def _without_loose_pairs(self, core: Collection[int], *, untied: bool) -> set[int]:
        """Drops nodes whose results could only leave the cut through an uncuttable tensor."""
        graph, nodes = self.graph, set(core)
        for index in sorted(core, reverse=True):
            names = graph.writes[index]
            if not any(graph.can_cut(name) or name in self.outputs for name in names):
                below = graph.readers(index)
                is_end = untied and index in graph.quantizers
                is_end = is_end and graph.dequantizers.isdisjoint(below)
                if not is_end and not any(reader in nodes for reader in below):
                    nodes.discard(index)
        return nodes
