"""Sets the whole model up as a scene, for one sample at one shape."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from bisect_trt.diagnose.problem import Problem
from bisect_trt.experiment import Experiment, Form, Profile, Shape
from bisect_trt.graph.types import fixed_shape, infer_types
from bisect_trt.inputs.generate import stretch
from bisect_trt.numerics.evaluation import Fact
from bisect_trt.search.lab import Lab
from bisect_trt.search.scene import Scene
from bisect_trt.search.spans import Spans
from bisect_trt.search.truth import Truth

Feeds = Mapping[str, np.ndarray]


class Stage:
    def __init__(self, lab: Lab, problem: Problem) -> None:
        self.lab = lab
        self.problem = problem
        self._truths: dict[str, tuple[Feeds, Truth]] = {}  # The latest for each set of shapes.

    def scene(self, feeds: Feeds, profile: int = 0) -> Scene:
        return Scene(self.lab, self._experiment(feeds, profile), self._spans)

    def profile_holding(self, feeds: Feeds) -> int | None:
        if not self.problem.profiles:
            return 0
        holding = (i for i, profile in enumerate(self.problem.profiles) if holds(profile, feeds))
        return next(holding, None)

    def share_truth(self, scene: Scene) -> None:
        """Whole scenes with equal inputs have one truth, so the reference runs only once."""
        feeds = scene.experiment.feeds
        known, truth = self._truths.get(_key(feeds), (None, None))
        if known and truth and all(np.array_equal(known[name], feeds[name]) for name in feeds):
            scene.truth = truth
        elif self._truths:
            first_feeds, first = next(iter(self._truths.values()))
            if _size(first_feeds) <= _size(feeds):
                scene.truth.lender = first.lender or first
        self._truths[_key(feeds)] = (feeds, scene.truth)

    @functools.cached_property
    def _spans(self) -> Spans:
        return Spans(self.problem.profiles, self._facts_at)

    def _experiment(self, feeds: Feeds, profile: int) -> Experiment:
        graph, problem = self.lab.graph, self.problem
        return Experiment(
            frozenset(range(len(graph.nodes))),
            graph.outputs,
            feeds,
            config=problem.config,
            profiles=problem.profiles,
            widened=problem.widened_nodes,
            profile=profile,
            form=Form.FILE if graph.saved else Form.COPY,
        )

    def _facts_at(self, profile: Profile, bound: int) -> Mapping[str, Fact]:
        feeds = at_bound(self.problem.samples[0].feeds, profile, bound)
        if _key(feeds) not in self._truths:
            self.share_truth(self.scene(feeds))
        survey = self._truths[_key(feeds)][1].survey
        facts = dict(survey.facts)
        if survey.gaps:
            graph = self.lab.graph
            for name, inferred in infer_types(graph.model, graph.nodes, shapes_of(feeds)).items():
                if (shape := fixed_shape(inferred)) is not None:
                    facts.setdefault(name, Fact(shape, ""))
        return facts


def at_bound(sample: Feeds, profile: Profile, bound: int, distinct: bool = False) -> Feeds:
    """The sample at a profile's min (0), opt (1) or max (2)."""
    feeds = at_shapes(sample, {n: span.shapes[bound] for n, span in profile.items()}, distinct)
    for name, span in profile.items():
        if span.values:
            feeds[name] = np.array(span.values[bound], sample[name].dtype).reshape(span.shapes[0])
    return feeds


def at_shapes(
    sample: Feeds, shapes: Mapping[str, Shape], distinct: bool = False
) -> dict[str, np.ndarray]:
    return {
        name: stretch(value, shapes[name], distinct) if name in shapes else value
        for name, value in sample.items()
    }


def shapes_of(feeds: Feeds) -> dict[str, Shape]:
    return {name: value.shape for name, value in feeds.items()}


def holds(profile: Profile, feeds: Feeds) -> bool:
    def within(bounds: tuple[Shape, Shape, Shape], now: Shape) -> bool:
        rows = zip(bounds[0], now, bounds[2], strict=False)
        return len(now) == len(bounds[0]) and all(low <= size <= high for low, size, high in rows)

    return all(
        within(span.values, tuple(feeds[name].reshape(-1).tolist()))
        if span.values
        else within(span.shapes, feeds[name].shape)
        for name, span in profile.items()
    )


def _size(feeds: Feeds) -> int:
    return sum(value.size for value in feeds.values())


def _key(feeds: Feeds) -> str:
    few = {n: v.tolist() for n, v in feeds.items() if v.size <= 16 and v.dtype.kind in "iub"}
    return repr((shapes_of(feeds), few))
