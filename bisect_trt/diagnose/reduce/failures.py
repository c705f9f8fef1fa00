"""Finds the smallest set of nodes on which the engine fails in the same way.

"The same" is the status, the stage and the first error less its names and numbers. Any other
failure counts as a pass, so the search cannot drift to a second problem.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from bisect_trt.diagnose.reduce.shrink import Part, shrink, without_readers
from bisect_trt.experiment import Outcome, Status
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.symptom import buried_reason, error_signature
from bisect_trt.trial.trial import Trial

# A build that is merely slow needs many nodes to be slow. A hang needs few.
MOST_HANGING_NODES = 8
_MOST_TRIED_ALONE = 3
_ALIKE = 0.8
_TELLING_WORDS = 3
_WORDED = (Status.PARSE_ERROR, Status.BUILD_ERROR)


@dataclass(frozen=True)
class Failure:
    status: Status
    stage: str
    signature: str
    reason: str = field(default="", compare=False)  # The start of one that is further down.

    @classmethod
    def of(cls, graph: Graph, outcome: Outcome) -> Failure:
        names = (*graph.index, *graph.producer, *graph.inputs) if outcome.message else ()
        # Which signal a memory error raises is luck.
        message = "" if outcome.status is Status.CRASH else outcome.message
        words = error_signature(buried_reason(message), names).split()[:_TELLING_WORDS]
        return cls(outcome.status, outcome.stage, error_signature(message, names), " ".join(words))

    def shown_by(self, graph: Graph, outcome: Outcome) -> bool:
        if outcome.status is not self.status:
            return False
        other = Failure.of(graph, outcome)
        return other == self and self._same_reason(other)

    def resembles(self, graph: Graph, outcome: Outcome) -> bool:
        """The same words in the same order, with more of them in one of the two."""
        other = Failure.of(graph, outcome)
        fewer, more = sorted((re.findall(r"\w+", f.signature) for f in (self, other)), key=len)
        rest = iter(more)
        alike = len(fewer) > _ALIKE * len(more) and all(word in rest for word in fewer)
        alike = alike and (other.status, other.stage) == (self.status, self.stage)
        return (other == self or alike) and self._same_reason(other)

    def _same_reason(self, other: Failure) -> bool:
        return self.reason.startswith(other.reason) or other.reason.startswith(self.reason)


def smallest_failing(trial: Trial, failure: Failure) -> Part | None:
    """None if a timeout turns out to belong to no small part."""
    graph = trial.graph
    at_parser = failure.stage == "parse" and trial.experiment.build_only

    def fails(part: Part) -> Collection[str] | None:
        cut = trial.cut(part.nodes, part.keep, untied=part.untied)
        if cut is None or not failure.shown_by(graph, cut.attempt(parse_only=at_parser)):
            return None
        trial.context.listener.suspects([graph.nodes[index].name for index in sorted(part.nodes)])
        return ()

    part = Part(trial.nodes - graph.literals, trial.outputs)
    while failure.status is Status.TIMEOUT and len(part.nodes) > MOST_HANGING_NODES:
        # Each timeout costs a whole deadline, so give up as soon as no half has the hang.
        order = sorted(part.nodes)
        half, quarter = (len(order) + 1) // 2, len(order) // 4
        halves = (order[:half], order[half:], order[quarter : quarter + half + 1])
        parts = (Part(frozenset(nodes), part.keep) for nodes in halves)
        smaller = next((other for other in parts if fails(other) is not None), None)
        if smaller is None:
            return None
        part = smaller

    def built(part: Part) -> Collection[int]:
        cut = trial.cut(part.nodes, part.keep, untied=part.untied)
        return cut.nodes if cut else ()

    part = without_readers(graph, shrink(graph, part, fails), fails, built)
    return _one_that_fails_alike(trial, part, failure) or part


def _one_that_fails_alike(trial: Trial, part: Part, failure: Failure) -> Part | None:
    """An error that spells out a node's surroundings reads differently once they are cut away."""
    if part.untied or failure.status not in _WORDED or not 1 < len(part.nodes) <= _MOST_TRIED_ALONE:
        return None
    for index in sorted(part.nodes):
        if (cut := trial.cut([index])) and failure.resembles(trial.graph, cut.attempt()):
            return Part(frozenset({index}))
    return None
