"""Runs a draft on the reference, in the draft's own types."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence

from bisect_trt.conversion.study import whole
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.numerics.evaluation import Evaluation, Question
from bisect_trt.session.start import Session

_KEPT = 4  # About as many passes as one build takes.


class DraftsOnReference:
    """Keeps its latest answers, so that another thread can ask for them ahead of need."""

    def __init__(self, session: Session) -> None:
        self._reference_of = functools.cache(
            lambda graph: session.reference(graph, session.engine.float32_bits)
        )
        self._kept = functools.lru_cache(_KEPT)(self._evaluated)
        self._turn = threading.Lock()

    def __call__(self, draft: Draft, each: Input, question: Question) -> Evaluation:
        with self._turn:
            return self._kept(draft, each, question)

    def ahead(
        self, draft: Draft, inputs: Sequence[Input], question: Question
    ) -> list[Callable[[], Evaluation]]:
        """Jobs for another thread."""
        self._reference_of(draft.graph)  # It may correct the graph's types, so it comes first.
        return [functools.partial(self, draft, each, question) for each in inputs[:_KEPT]]

    def _evaluated(self, draft: Draft, each: Input, question: Question) -> Evaluation:
        feeds = {name: each.trial.experiment.feeds[name] for name in draft.graph.inputs}
        experiment = dataclasses.replace(whole(draft.graph, draft.config), feeds=feeds)
        return self._reference_of(draft.graph)(experiment, question)
