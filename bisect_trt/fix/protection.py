"""What every draft keeps in FP32, whichever other remedies it has."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from bisect_trt.conversion.activations import whole_activations
from bisect_trt.conversion.kept import Kept, Reason, in_float32
from bisect_trt.conversion.margin import Formats, Peak, RangeUse, nearest_limit, protected
from bisect_trt.conversion.study import whole
from bisect_trt.diagnose.classify.conversion import peak_over
from bisect_trt.diagnose.classify.overflows import forced_by_range
from bisect_trt.diagnose.problem import Problem
from bisect_trt.fix.draft import Draft
from bisect_trt.graph.index import Graph
from bisect_trt.graph.precision import low_nodes
from bisect_trt.numerics.evaluation import Evaluation, Question
from bisect_trt.session.start import Session
from bisect_trt.trial import Trial


class Protection:
    """The guards and the margin, from `trials` of the original on every input that is checked."""

    def __init__(self, problem: Problem, trials: Sequence[Trial], session: Session) -> None:
        self.for_limit = Kept()  # What the user's limit on the error needs on top.
        self._problem, self._trials, self._session = problem, trials, session
        self._safe = functools.cache(self._protected)
        self._survey = functools.cache(self._surveyed)

    def __call__(self, graph: Graph) -> Kept:
        return self.safe(graph) | self.for_limit

    def safe(self, graph: Graph) -> Kept:
        return self._safe(graph) if self._trials[0].expected.low_precision else Kept()

    def nearest(self, draft: Draft) -> RangeUse | None:
        """The tensor with the least room, of those that the draft holds in 16 bits."""
        if not self._trials[0].expected.low_precision:
            return None
        graph = draft.problem.graph
        return nearest_limit(graph, self._formats(graph), self._peak(graph), draft.kept)

    def _protected(self, graph: Graph) -> Kept:
        facts = {**self._survey(graph).facts, **self._trials[0].expected.facts}
        margin = self._problem.conversion.margin
        formats = self._formats(graph)
        kept = protected(graph, formats, self._peak(graph), facts, margin) | self._harmful_masks
        if self._problem.config.precision and self._session.engine.kind.prefers_whole_activations:
            kept |= whole_activations(graph, formats, kept, facts)
        return kept

    @functools.cached_property
    def _harmful_masks(self) -> Kept:
        """A model that was saved in 16 bits has no guards, and the margin leaves its masks out."""
        if self._problem.config.precision:
            return Kept()
        nodes = self._problem.graph.nodes
        return in_float32(
            (nodes[i].name for i in sorted(forced_by_range(self._trials))), Reason.RANGE
        )

    def _formats(self, graph: Graph) -> Formats:
        return low_nodes(graph, whole(graph, self._problem.config, self._problem.widened))

    @functools.cached_property
    def _known_peak(self) -> Peak:
        return peak_over(self._trials)

    def _peak(self, graph: Graph) -> Peak:
        new = self._survey(graph).facts
        return lambda name: max(self._known_peak(name), new[name].peak if name in new else 0.0)

    def _surveyed(self, graph: Graph) -> Evaluation:
        """A remedy's own tensors are measured on one input, since there may be many drafts."""
        if graph.producer.keys() <= self._problem.graph.producer.keys():
            return Evaluation()
        feeds = self._trials[0].experiment.feeds
        experiment = dataclasses.replace(whole(graph, self._problem.config), feeds=feeds)
        reference = self._session.reference(graph, self._session.engine.float32_bits)
        return reference(experiment, Question(ranges=True))
