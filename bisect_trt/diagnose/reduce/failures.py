"""Finds the smallest set of nodes on which the engine fails in the same way.

"The same" is the status, the stage and the first error less its names and numbers. Any other
failure counts as a pass, so the search cannot drift to a second problem.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.explain import stops
from bisect_trt.diagnose.reduce import alike
from bisect_trt.diagnose.reduce.alike import Place
from bisect_trt.diagnose.reduce.shrink import Selection, shrink, without_readers
from bisect_trt.graph.index import Graph, all_nodes, spread
from bisect_trt.graph.sized import SIZED_BY_DATA
from bisect_trt.numerics.symptom import buried_reason, error_signature
from bisect_trt.thresholds import MOST_HANGING_NODES, SHARED_WORDS
from bisect_trt.trial import Trial

_MOST_TRIED_ALONE = 3
_TELLING_WORDS = 3
_FEW_PLACES = 4  # Up to so many are built one by one; more are first built together.
_WORDED = (Status.PARSE_ERROR, Status.BUILD_ERROR)


@dataclass(frozen=True)
class Failure:
    """The symptom of a model that gives no tensors."""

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
        similar = len(fewer) > SHARED_WORDS * len(more) and all(word in rest for word in fewer)
        similar = similar and (other.status, other.stage) == (self.status, self.stage)
        return (other == self or similar) and self._same_reason(other)

    def in_cut(self, cut: Trial | None) -> bool:
        return cut is not None and self.resembles(cut.graph, self.attempt(cut))

    def attempt(self, cut: Trial) -> Outcome:
        return cut.attempt(parse_only=self.stage == "parse" and cut.experiment.build_only)

    def _same_reason(self, other: Failure) -> bool:
        return self.reason.startswith(other.reason) or other.reason.startswith(self.reason)


class Refused(NamedTuple):
    trial: Trial
    places: tuple[Place, ...]
    reasons: Mapping[str, str] = {}  # The parser's, by node.


def named_by_parser(trial: Trial, outcome: Outcome) -> dict[Hashable, Refused]:
    """The nodes that the parser refuses alone too, grouped by operator and reason.

    All that makes and reads one list is one place.
    """
    graph = trial.graph
    named = {graph.index[name] for name in outcome.named_nodes if name in graph.index} & trial.nodes

    def alone(nodes: Collection[int]) -> Trial | None:
        whole, untied = graph.whole_pairs(nodes), not graph.quantizers.isdisjoint(nodes)
        return trial.cut(whole, apart=graph.written_by(whole), untied=untied)

    def with_its_list(index: int) -> frozenset[int]:
        if "Sequence" not in graph.nodes[index].op_type:
            return frozenset({index})
        return trial.nodes & spread([index], graph.joined_by_lists)

    def places(names: Collection[str]) -> tuple[Place, ...]:
        """Only the first needs its cut, for the bundle."""
        indices = sorted(graph.index[name] for name in names)
        parts = [Selection(nodes) for nodes in dict.fromkeys(map(with_its_list, indices))]
        return tuple(Place.of(p, alone(p.nodes) if p is parts[0] else None) for p in parts)

    apart = alone({each for index in named for each in with_its_list(index)}) if named else None
    groups: dict[Hashable, dict[str, str]] = defaultdict(dict)
    for name, reason in (apart.attempt().named_nodes if apart else {}).items():
        if (index := graph.index.get(name, -1)) in named:
            op_type, kind = graph.nodes[index].op_type, error_signature(reason).partition(":")[0]
            key = "a list" if "Sequence" in op_type and any(graph.joined_by_lists(index)) else None
            groups[key or (op_type, kind)][name] = outcome.named_nodes[name]
    return {key: Refused(trial, places(said), said) for key, said in groups.items()}


def picking_rows(trial: Trial, outcome: Outcome) -> dict[Hashable, Refused]:
    """Tries the nodes that pick rows by the data, which spares a search of the whole model.

    Those that hold the same such operator are one fault, whatever their sizes and bodies.
    """
    graph, failure = trial.graph, Failure.of(trial.graph, outcome)
    if outcome.status not in _WORDED:
        return {}
    groups: dict[Hashable, list[Place]] = defaultdict(list)
    for index in sorted(trial.nodes):
        inner = all_nodes([graph.nodes[index]])
        if operators := SIZED_BY_DATA.intersection(node.op_type for node in inner):
            cut = trial.cut([index])
            if failure.in_cut(cut):
                key = (graph.nodes[index].op_type, operators, failure)
                groups[key].append(Place.of(Selection(frozenset({index})), cut))
    return {key: Refused(trial, tuple(places)) for key, places in groups.items()}


def shrunk(
    trial: Trial, source: Trial, outcome: Outcome, gone: set[int]
) -> dict[Hashable, Refused]:
    """The smallest part of `trial` that fails, and the places in `source` that fail as it does."""
    graph, failure = trial.graph, Failure.of(trial.graph, outcome)
    if (part := _smallest_failing(trial, failure)) is None:
        raise stops.merely_slow(outcome)
    cut = trial.cut(part.nodes, part.keep, untied=part.untied)
    if cut is None or not failure.resembles(graph, cut.attempt()):
        raise stops.no_cut_repeats(outcome)
    first = Place.of(part, cut)
    # Each try of a hang would cost a whole deadline.
    others = [] if outcome.status is Status.TIMEOUT else alike.lookalikes(source, first, gone)
    suspects = _failing(source, others, failure)
    # Those that fail alone would make their neighbours seem to fail.
    taken = alike.nodes_of([first, *suspects]) | gone
    places = [p for p in suspects if failure.in_cut(alike.among_neighbours(source, p.order, taken))]
    operators = tuple(sorted(graph.nodes[index].op_type for index in part.nodes))
    pattern = part.nodes if alike.has_body(graph, part.nodes) else operators
    return {(pattern, failure, failure.reason): Refused(trial, (first, *places))}


def without(trial: Trial, nodes: Collection[int]) -> Trial | None:
    graph = trial.graph
    gone = {*nodes, *graph.whole_pairs(nodes) & graph.dequantizers}
    for index in sorted(set(nodes) - graph.quantizers):
        if not all(map(graph.can_cut, graph.writes[index])):
            gone.update(graph.readers(index))
    return trial.splice(trial.leaving(gone), drop=gone)


def _failing(trial: Trial, places: list[Place], failure: Failure) -> list[Place]:
    """The places that fail in this way when cut out. One build of many can clear them all."""
    if len(places) <= _FEW_PLACES:
        return [place for place in places if failure.in_cut(place.cut)]
    ends = [name for place in places if place.cut for name in place.cut.outputs]
    apart = set(ends).difference(name for place in places for name in place.part.keep)
    many = trial.cut(alike.nodes_of(places), ends, apart, untied=places[0].part.untied)
    if many is not None and not failure.attempt(many).failed:
        return []
    half = len(places) // 2
    return _failing(trial, places[:half], failure) + _failing(trial, places[half:], failure)


def _smallest_failing(trial: Trial, failure: Failure) -> Selection | None:
    """None if a timeout turns out to belong to no small part."""
    graph = trial.graph

    def fails(part: Selection) -> Collection[str] | None:
        cut = trial.cut(part.nodes, part.keep, untied=part.untied)
        if cut is None or not failure.shown_by(graph, failure.attempt(cut)):
            return None
        trial.suspect(part.nodes)
        return ()

    part = Selection(trial.nodes - graph.literals, trial.outputs)
    while failure.status is Status.TIMEOUT and len(part.nodes) > MOST_HANGING_NODES:
        # Each timeout costs a whole deadline, so give up as soon as no half has the hang.
        order = sorted(part.nodes)
        half, quarter = (len(order) + 1) // 2, len(order) // 4
        halves = (order[:half], order[half:], order[quarter : quarter + half + 1])
        parts = (Selection(frozenset(nodes), part.keep) for nodes in halves)
        smaller = next((other for other in parts if fails(other) is not None), None)
        if smaller is None:
            return None
        part = smaller

    def built(part: Selection) -> Collection[int]:
        cut = trial.cut(part.nodes, part.keep, untied=part.untied)
        return cut.nodes if cut else ()

    part = without_readers(graph, shrink(graph, part, fails), fails, built)
    return _one_that_fails_alike(trial, part, failure) or part


def _one_that_fails_alike(trial: Trial, part: Selection, failure: Failure) -> Selection | None:
    """An error that spells out a node's surroundings reads differently once they are cut away."""
    if part.untied or failure.status not in _WORDED or not 1 < len(part.nodes) <= _MOST_TRIED_ALONE:
        return None
    for index in sorted(part.nodes):
        if (cut := trial.cut([index])) and failure.resembles(trial.graph, cut.attempt()):
            return Selection(frozenset({index}))
    return None
