"""The tensors that cross from one stage to another: their types, profiles and values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from bisect_trt.core.experiment import Profile, Shape, Span
from bisect_trt.diagnose.reproduce.whole_model import holds, size_of
from bisect_trt.fix.sizing import Extremes, may_resize
from bisect_trt.fix.split.partition import Partition, StageNodes
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.graph.index import Graph
from bisect_trt.graph.shape_inputs import shape_inputs
from bisect_trt.graph.types import dimensions, fixed_shape, numpy_type, onnx_type_named
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.generate import stretch
from bisect_trt.numerics.rounding import convert

Shapes = Mapping[str, Shape]


class Crossing:
    """What the whole model's inputs, and its profiles, become at the cuts of one partition."""

    def __init__(
        self, partition: Partition, checks: Sequence[Input], profiles: Sequence[Profile]
    ) -> None:
        self._graph = graph = partition.graph
        self._checks, self._profiles = checks, profiles
        self._own = [check for check in checks if check.given] or checks[:1]
        self._first = self._own[0].trial
        engines = [stage for stage in partition.stages if stage.on_engine]
        self._resizing = may_resize(graph, partition.staying)
        behind = set(graph.written_by(graph.descendants(self._resizing)))
        self._names = list(dict.fromkeys(name for stage in engines for name in stage.inputs))
        # The engines' inputs whose size may depend on the data.
        self.open_ended = [name for name in self._names if name in behind]
        self._results = [n for stage in engines for n in stage.outputs if n in behind]
        self._seen = [self._shapes_under(number) for number in range(len(profiles) or 1)]

    def described(self, stage: StageNodes) -> dict[str, onnx.ValueInfoProto]:
        return {name: self._described(name, stage) for name in stage.inputs}

    def profiles(self, part: Graph) -> tuple[Profile, ...]:
        free = [name for name, value in part.inputs.items() if fixed_shape(value.type) is None]
        own = self._first.expected.values(part.inputs.keys() - self._graph.inputs.keys())
        as_shapes = shape_inputs(part.model.graph, own)
        found = []
        for number, given in enumerate(self._profiles or ({},)):
            profile = {}
            for name in part.inputs:
                span = given.get(name) or self._span(name, number)
                if name in given or (name in as_shapes and span.values):
                    profile[name] = span
                elif name in free:
                    profile[name] = Span(span.shapes)
            found.append(profile)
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

    def _shapes_under(self, profile: int) -> list[Shapes]:
        trials = [each.trial for each in self._checks if each.setup.profile == profile]
        trials.sort(key=lambda trial: size_of(trial.experiment.feeds))
        runs = [trial.expected.facts for trial in trials]
        if trials and self.open_ended:
            runs.append(
                Extremes(trials[0], self._resizing, self.open_ended).smallest(self._results)
            )
            runs.append(Extremes(trials[-1], self._resizing, self.open_ended).largest())
            # What no forced size reaches is as in the run that each started from.
            runs[-2:] = {**runs[0], **runs[-2]}, {**runs[-3], **runs[-1]}
        ranks = {name: len(self._first.expected.facts[name].shape) for name in self._names}
        shapes = [{n: facts[n].shape for n in self._names if n in facts} for facts in runs]
        return [run for run in shapes if {n: len(shape) for n, shape in run.items()} == ranks]

    def _span(self, name: str, number: int) -> Span:
        fact = self._first.expected.facts[name]
        value: np.ndarray = np.broadcast_to(np.zeros((), np.float32), fact.shape)
        if fact.values is not None:
            value = np.array(fact.values, np.int64).reshape(fact.shape)
        carried = self._first.spans.of(name, value)
        span = carried[number] if carried else None
        if name not in self.open_ended:
            return span or Span((fact.shape,) * 3)
        shapes = [run[name] for run in self._seen[number]] or [fact.shape]
        # Few engines build for an empty tensor, so the chain leaves that to ONNX Runtime.
        low = tuple(max(min(sizes), 1) for sizes in zip(*shapes, strict=True))
        high = tuple(max(*sizes, 1) for sizes in zip(*shapes, strict=True))
        usual = span.shapes[1] if span else fact.shape
        return Span((low, tuple(map(min, map(max, usual, low), high)), high))

    def _described(self, name: str, stage: StageNodes) -> onnx.ValueInfoProto:
        graph, fact = self._graph, self._first.expected.facts[name]
        if name in graph.inputs:
            return graph.inputs[name]
        known = dimensions(graph.types[name]) if name in graph.types else None
        if known is None or len(known) != len(fact.shape):
            known = ("?",) * len(fact.shape)
        dims = [
            size if isinstance(size, int) else self._size(name, axis, stage)
            for axis, size in enumerate(known)
        ]
        element = graph.element_type(name) or onnx_type_named(fact.dtype)
        return helper.make_tensor_value_info(name, element, dims)

    def _size(self, name: str, axis: int, stage: StageNodes) -> int | str:
        """The size or name of an axis that ONNX cannot infer. Axes that move together share one."""
        own_name = f"cut{stage.inputs.index(name)}_{axis}"
        if not stage.on_engine:
            return own_name
        runs = [run for under in self._seen for run in under]
        sizes = [run[name][axis] for run in runs]
        if len(set(sizes)) == 1:
            inputs = self._graph.inputs.values()
            all_known = self._profiles or all(fixed_shape(v.type) is not None for v in inputs)
            return sizes[0] if all_known and name not in self.open_ended else own_name
        alike = (
            (other, position)
            for other in sorted(stage.inputs, key=lambda each: each not in self._graph.inputs)
            for position in range(len(runs[0][other]))
            if [run[other][position] for run in runs] == sizes
        )
        other, position = next(alike)
        if other in self._graph.inputs:
            stated = (dimensions(self._graph.inputs[other].type) or ())[position : position + 1]
            return stated[0] if stated and stated[0] != "?" else own_name
        return f"cut{stage.inputs.index(other)}_{position}"


def as_fed(graph: Graph, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The graph's inputs in its own types, which the reference may have widened."""
    return {n: convert(values[n], numpy_type(graph.element_type(n))) for n in graph.inputs}
