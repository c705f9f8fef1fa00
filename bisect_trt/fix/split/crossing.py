"""The tensors that cross from one stage to another: their types, profiles and values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from bisect_trt.core.experiment import Profile, Shape, Span
from bisect_trt.diagnose.reproduce.whole_model import at_shapes, corner, holds, size_of, with_values
from bisect_trt.fix.sizing import Extremes, Facts, may_resize
from bisect_trt.fix.split.partition import Partition, StageNodes
from bisect_trt.fix.split.proven import Proven
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.graph.index import Graph
from bisect_trt.graph.shape_inputs import shape_inputs
from bisect_trt.graph.types import dimensions, fixed_shape, numpy_type, onnx_type_named
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.generate import stretch
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.rounding import convert
from bisect_trt.trial import Trial


class Crossing:
    """What the whole model's inputs, and its profiles, become at the cuts of one partition."""

    def __init__(
        self,
        partition: Partition,
        checks: Sequence[Input],
        profiles: Sequence[Profile],
        uneven: Sequence[Sequence[Trial]],
    ) -> None:
        """`uneven` has more trials of the whole model under each profile."""
        self._graph = graph = partition.graph
        self._checks, self._profiles = checks, profiles
        self._own = [check for check in checks if check.given] or checks[:1]
        self._first = self._own[0].trial
        engines = [stage for stage in partition.stages if stage.on_engine]
        self._resizing = may_resize(graph, partition.with_lists(partition.staying))
        behind = set(graph.written_by(graph.descendants(self._resizing)))
        self._names = list(dict.fromkeys(name for stage in engines for name in stage.inputs))
        # The engines' inputs whose size may depend on the data.
        self.open_ended = [name for name in self._names if name in behind]
        self._results = [n for stage in engines for n in stage.outputs if n in behind]
        self._proven = Proven(graph, self._first.expected.facts)
        self._seen = [self._runs_under(number) for number in range(len(profiles) or 1)]
        self._uneven = [self._with_largest(trials, trials) for trials in uneven] or [[]]

    def described(self, stage: StageNodes) -> dict[str, onnx.ValueInfoProto]:
        return {name: self._described(name, stage) for name in stage.inputs}

    def may_change_rank(self, stage: StageNodes) -> bool:
        return not all(map(self._proven.has_one_rank, stage.inputs))

    def profiles(self, part: Graph) -> tuple[Profile, ...]:
        found = []
        for number, (seen, uneven) in enumerate(zip(self._seen, self._uneven, strict=True)):
            narrow = self._profile(part, number, seen)
            wide = self._profile(part, number, [*seen, *uneven])
            # TensorRT builds only if the sizes fit together at both ends. The largest height and
            # width may never come at once, and then do not fit the largest area.
            if wide != narrow and not self._ends_run(part, wide) and self._ends_run(part, narrow):
                found.append(narrow)
            else:
                found.append(wide)
        return tuple(found) if any(found) else ()

    def samples(self, part: Graph, profiles: Sequence[Profile]) -> list[Sample]:
        """The user's own, as they reach this stage. One with no rows there cannot show much."""
        found = []
        for check in self._own:
            values = {**check.trial.expected.values(part.inputs), **check.trial.experiment.feeds}
            found.append(Sample(check.setup.sample.label, as_fed(part, values)))
        if not profiles:
            return found
        if held := [each for each in found if any(holds(p, each.feeds) for p in profiles)]:
            return held
        feeds = found[0].feeds
        filled = {name: stretch(feeds[name], span.shapes[1]) for name, span in profiles[0].items()}
        return [Sample(f"{found[0].label}, filled", {**feeds, **filled})]

    def _runs_under(self, profile: int) -> list[Facts]:
        trials = [each.trial for each in self._checks if each.setup.profile == profile]
        trials.sort(key=lambda trial: size_of(trial.experiment.feeds))
        if not (trials and self.open_ended):
            return self._with_largest(trials, ())
        # What no forced size reaches is as in the run that it started from.
        least = Extremes(trials[0], self._resizing, self.open_ended).smallest(self._results)
        own = [check.trial for check in self._own if check.trial in trials]
        return [
            *self._of_usual_ranks([{**trials[0].expected.facts, **least}]),
            *self._with_largest(trials, [trials[-1], *own]),
        ]

    def _with_largest(self, trials: Sequence[Trial], starts: Sequence[Trial]) -> list[Facts]:
        """These runs, and what the first of `starts` grows to, and any that gives an input most."""
        runs = [trial.expected.facts for trial in trials]
        fullest = list(starts[:1]) if self.open_ended else []
        for name in self.open_ended:
            sizes = {t: t.expected.facts[name].size for t in starts if name in t.expected.facts}
            fullest += sorted(sizes, key=sizes.__getitem__, reverse=True)[:1]
        for trial in dict.fromkeys(fullest):
            most = Extremes(trial, self._resizing, self.open_ended).largest()
            runs.append({**trial.expected.facts, **most})
        return self._of_usual_ranks(runs)

    def _of_usual_ranks(self, runs: Sequence[Facts]) -> list[Facts]:
        ranks = {name: len(self._first.expected.facts[name].shape) for name in self._names}
        return [run for run in runs if {n: len(run[n].shape) for n in ranks if n in run} == ranks]

    def _profile(self, part: Graph, number: int, runs: Sequence[Facts]) -> Profile:
        given = self._profiles[number] if self._profiles else {}
        own = self._first.expected.values(part.inputs.keys() - self._graph.inputs.keys())
        as_shapes = shape_inputs(part.model.graph, own)
        profile = {}
        for name, value in part.inputs.items():
            span = given.get(name) or self._span(name, number, runs)
            if name in given or (name in as_shapes and span.values):
                profile[name] = span
            elif fixed_shape(value.type) is None:
                profile[name] = Span(span.shapes)
        return profile

    def _span(self, name: str, number: int, runs: Sequence[Facts]) -> Span:
        fact = self._first.expected.facts[name]
        value: np.ndarray = np.broadcast_to(np.zeros((), np.float32), fact.shape)
        if fact.values is not None:
            value = np.array(fact.values, np.int64).reshape(fact.shape)
        carried = self._first.spans.of(name, value)
        span = (carried[number] if carried else None) or Span((fact.shape,) * 3)
        shapes = [run[name].shape for run in runs] or [fact.shape]
        if name in self.open_ended:
            # Few engines build for an empty tensor, so the chain leaves that to ONNX Runtime.
            return Span(_around(span.shapes[1], [tuple(max(n, 1) for n in s) for s in shapes]))
        bounds = _around(span.shapes[1], [*span.shapes, *shapes])
        if span.values is None or bounds[0] != bounds[2]:
            return Span(bounds)
        held = filter(None, (run[name].values for run in runs))
        return Span(bounds, _around(span.values[1], [*span.values, *held]))

    def _ends_run(self, part: Graph, profile: Profile) -> bool:
        """Whether the reference can run a stage at its profile's min and max."""
        expected = self._first.expected
        own = {**expected.values(part.inputs), **self._first.experiment.feeds}
        question = Question(substitutes=expected.survey.substituted)
        ends = (with_values(at_shapes(own, corner(profile, b)), profile, b) for b in (0, 2))
        return not any(expected.ask(part.outputs, question, feeds).gaps for feeds in ends)

    def _described(self, name: str, stage: StageNodes) -> onnx.ValueInfoProto:
        graph, fact = self._graph, self._first.expected.facts[name]
        if name in graph.inputs:
            return graph.inputs[name]
        element = graph.element_type(name) or onnx_type_named(fact.dtype)
        if not (stage.on_engine or self._proven.has_one_rank(name)):
            return helper.make_tensor_value_info(name, element, None)
        dims = [
            size if self._is_fixed(name, axis, stage) else self._label(name, axis, stage)
            for axis, size in enumerate(fact.shape)
        ]
        return helper.make_tensor_value_info(name, element, dims)

    def _is_fixed(self, name: str, axis: int, stage: StageNodes) -> bool:
        """Only an engine gains by a size that the model's own types leave open."""
        if not self._proven.has_one_size(name, axis):
            return False
        if stage.on_engine and len(set(self._sizes(name, axis))) > 1:
            return False  # What a file states of a custom operator's result can be wrong.
        if stage.on_engine and name not in self.open_ended:
            return True
        known = dimensions(self._graph.types.get(name, onnx.TypeProto())) or ()
        return any(isinstance(size, int) for size in known[axis : axis + 1])

    def _label(self, name: str, axis: int, stage: StageNodes) -> str:
        """Axes that moved together in every run share a name, and the chain checks that they do."""
        own_name = f"cut{stage.inputs.index(name)}_{axis}"
        if not stage.on_engine or len(set(sizes := self._sizes(name, axis))) <= 1:
            return own_name
        other, position = next(
            (other, position)
            for other in sorted(stage.inputs, key=lambda each: each not in self._graph.inputs)
            for position in range(len(self._first.expected.facts[other].shape))
            if self._sizes(other, position) == sizes
        )
        if other in self._graph.inputs:
            stated = (dimensions(self._graph.inputs[other].type) or ())[position : position + 1]
            return str(stated[0]) if stated and stated[0] != "?" else own_name
        return f"cut{stage.inputs.index(other)}_{position}"

    def _sizes(self, name: str, axis: int) -> list[int]:
        return [run[name].shape[axis] for runs in (*self._seen, *self._uneven) for run in runs]


def _around(usual: Shape, seen: Sequence[Shape]) -> tuple[Shape, Shape, Shape]:
    """The least, the usual and the most of each axis."""
    axes = list(zip(*seen, strict=True))
    low, high = tuple(map(min, axes)), tuple(map(max, axes))
    return low, tuple(map(min, map(max, usual, low), high)), high


def as_fed(graph: Graph, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The graph's inputs in its own types, which the reference may have widened."""
    return {n: convert(values[n], numpy_type(graph.element_type(n))) for n in graph.inputs}
