"""Holds a changed model to the original on the reference alone, with no engine involved."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bisect_trt.core.experiment import BuildConfig, Experiment, Outcome, Status
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Evaluation, Question
from bisect_trt.session.start import Session
from bisect_trt.trial import Trial

# Equal formulas differ by the order of their FP32 sums, which costs a few of the 23 bits.
_BITS = 14


@dataclass(frozen=True, eq=False)
class Likeness:
    objection: str  # Empty if the two are equal.
    ranks: dict[str, int]  # Of the changed model's tensors.


class Equivalence:
    """Allows far less than an engine's rounding, and remembers its answers."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._strict: dict[Trial, Trial] = {}
        self._known: dict[tuple[Graph, Trial], Likeness] = {}

    def __call__(self, changed: Graph, original: Trial) -> Likeness:
        if changed is original.graph:
            return Likeness("", {})
        if (changed, original) not in self._known:
            found = self.evaluate(changed, original.experiment.feeds, Question())
            ranks = {name: len(fact.shape) for name, fact in found.facts.items()}
            self._known[changed, original] = Likeness(self._objection(found, original), ranks)
        return self._known[changed, original]

    def evaluate(
        self, graph: Graph, given: Mapping[str, np.ndarray], question: Question
    ) -> Evaluation:
        feeds = {name: given[name] for name in graph.inputs}
        whole = Experiment(frozenset(range(len(graph.nodes))), graph.outputs, feeds)
        return self._session.reference(graph, _BITS)(whole, question)

    def _objection(self, found: Evaluation, original: Trial) -> str:
        if original.expected.survey.tensors.keys() - found.tensors.keys():
            return f"the reference cannot run {listing(found.gaps) or 'it'}"
        if original not in self._strict:
            context = dataclasses.replace(
                original.context,
                reference=self._session.reference(original.graph, _BITS),
                engine=dataclasses.replace(original.context.engine, float32_bits=_BITS),
            )
            unconverted = dataclasses.replace(original.experiment, config=BuildConfig())
            self._strict[original] = Trial(context, unconverted)
        wrong = self._strict[original].judge(Outcome(Status.RAN, found.tensors)).symptom.wrong
        return f"{listing(wrong)}: not the original's on the reference" if wrong else ""
