"""Builds a large model in pieces, each on right inputs, to find one that is wrong by itself.

No tensor inside a piece is marked, so its fusions stay. All pieces together cost one whole build,
and those after the first wrong one are never built.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.core.experiment import Experiment
from bisect_trt.diagnose.locate.marks import live_tensors
from bisect_trt.diagnose.locate.stretches import stretch_ends, stretch_nodes
from bisect_trt.diagnose.prove import is_all_of
from bisect_trt.numerics.compare import State
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.trial import Repeats, Trial

_FEWEST_NODES = 60  # In a smaller model, marking every tensor takes fewer builds.
_PIECE_NODES = 20  # Several times as many as most fusions, so that few are cut through.
_BUILDS = 4  # More would waste less of the last, but each has a fixed cost.


@dataclass(frozen=True, eq=False)
class Piece:
    """One that is wrong by itself."""

    nodes: frozenset[int]
    end: str  # Its first wrong result.
    values: Mapping[str, np.ndarray]  # All its wrong results.
    cleared: frozenset[int]  # The nodes that were seen to be right.


def wrong_pieces(trial: Trial, symptom: Symptom) -> Iterator[Piece]:
    """Wrong floats tie a piece to the symptom. Any NaN looks like another, and so needs more."""
    pieces = _wrong_alone(trial, symptom.wrong)
    if all(wrong.distinctive for wrong in symptom.wrong.values()):
        return pieces
    pieces = itertools.takewhile(lambda piece: _wrong_in_place(trial, symptom, piece), pieces)
    return itertools.chain(_where_nan_begins(trial, symptom), pieces)


def _where_nan_begins(trial: Trial, symptom: Symptom) -> Iterator[Piece]:
    """It takes a whole build to see a NaN in place. That of the stretches finds it as well."""
    graph, expected = trial.graph, trial.expected
    only_nan = all(wrong.comparison.state is State.NON_FINITE for wrong in symptom.wrong.values())
    marks = stretch_ends(trial, trial.outputs) if only_nan and any(_divisions(trial)) else []
    if not 0 < sum(expected.facts[name].size for name in marks) <= expected.markable_bytes:
        return
    trial.listener.step("locate")
    observed = trial.observe(marks)
    if observed.match(symptom) is not Match.SAME:
        return
    suspects, own = graph.ancestors(symptom.wrong, trial.given, by_value=True), observed.tensors
    shown = (name for name in graph.written_by(suspects) if name in own)
    right = expected.values(name for name in shown if not np.isfinite(own[name]).all())
    spoilt = (n for n in right if expected.between(n, right[n], own[n]).state is State.NON_FINITE)
    if (end := next(spoilt, None)) is None:
        return
    nodes = stretch_nodes(trial, marks, end) - graph.derived
    before = {name: own[name] for name in graph.read_by(nodes) if name in marks}
    if all(found.right for found in expected.judge(before, thorough=False).values()):
        trial.suspect(nodes)
        cleared = frozenset(graph.ancestors(before, trial.given) - graph.derived)
        yield Piece(nodes, end, {end: own[end]}, cleared)


def _wrong_in_place(trial: Trial, symptom: Symptom, piece: Piece) -> bool:
    """In the whole model, with its ends marked: right values go in, and wrong ones come out."""
    graph = trial.graph
    before = sorted(filter(graph.can_mark, _handed(trial, [piece.nodes]) - trial.given))
    observed = trial.observe([*before, piece.end])
    if observed.match(symptom) is not Match.SAME:
        return False
    marked = {name: observed.tensors[name] for name in (*before, piece.end)}
    found = trial.expected.judge(marked, thorough=False)
    return found[piece.end].wrong and all(found[name].right for name in before)


def _wrong_alone(trial: Trial, outputs: Collection[str]) -> Iterator[Piece]:
    """The pieces behind these outputs that are wrong. If none is, the model is cut elsewhere."""
    graph = trial.graph
    suspects = graph.ancestors(outputs, trial.given, by_value=True)
    for pieces in _divisions(trial):
        trial.listener.step("locate")
        builds = [each for each in _in_builds(pieces) if any(suspects & piece for piece in each)]
        cleared: set[int] = set()
        found = False
        for number, together in enumerate(builds):
            trial.prefetch(_experiments(trial, builds[number + 1 :]))
            if (cut := _apart(trial, together)) is None:
                continue
            observed = cut.observe()
            for piece in together:
                ends = [name for name in graph.written_by(piece) if name in observed.comparisons]
                if ends and all(observed.comparisons[name].right for name in ends):
                    cleared |= piece
            for piece in together:
                wrong = [
                    n for n in graph.written_by(piece & suspects) if n in observed.symptom.wrong
                ]
                if wrong:
                    found, values = True, {name: observed.tensors[name] for name in wrong}
                    nodes = piece.intersection(graph.ancestors(wrong[:1], trial.given))
                    trial.suspect(nodes)
                    yield Piece(nodes, wrong[0], values, frozenset(cleared))
            trial.suspect(suspects - cleared - graph.derived)
        if found:
            return


def explaining_piece(trial: Trial, symptom: Symptom) -> Piece | None:
    """The first wrong one, if its wrong values are all of the symptom."""
    piece = next(wrong_pieces(trial, symptom), None)
    return piece if piece and is_all_of(symptom, trial.replay(piece.values)) else None


def likely_pieces(trial: Trial) -> Iterator[Experiment | None]:
    """The builds with which any search of this trial begins."""
    for pieces in itertools.islice(_divisions(trial), 1):
        yield from _experiments(trial, _in_builds(pieces))


def _experiments(
    trial: Trial, builds: Sequence[Sequence[frozenset[int]]]
) -> Iterator[Experiment | None]:
    trial.expected.values(name for together in builds for name in _handed(trial, together))
    cuts = (_apart(trial, together) for together in builds)
    yield from (cut.asked() for cut in cuts if cut)


def _divisions(trial: Trial) -> Iterator[list[frozenset[int]]]:
    """Two ways to cut the model. What one cuts through, the other leaves whole."""
    graph, options = trial.graph, trial.context.options
    order = graph.post_order(trial.outputs, trial.given, by_value=True)
    order = [index for index in order if index not in graph.derived]
    if len(order) <= _FEWEST_NODES or options.binary or trial.repeats != Repeats():
        return
    facts = trial.expected.facts
    costs = _costs_of_ending(trial, order)

    def cut_at(ends: list[int]) -> list[frozenset[int]]:
        bounds = itertools.pairwise([0, *(end + 1 for end in ends), len(order)])
        return [frozenset(order[start:stop]) for start, stop in bounds if start < stop]

    def fits(together: Sequence[frozenset[int]]) -> bool:
        names = [name for name in _between(trial, together) if name in facts]
        size = 4 * sum(math.prod(facts[name].shape) for name in names)
        small = len(together) == 1 or 2 * size <= trial.expected.markable_bytes  # In, and out.
        return small and len(names) <= options.max_marks

    length = _PIECE_NODES
    ends = _cheapest_ends(costs, length)
    while not all(map(fits, _in_builds(cut_at(ends)))):
        length *= 2
        if length > len(order) // 2:
            return
        ends = _cheapest_ends(costs, length)
    for chosen in (ends, _between_ends(costs, ends)):
        pieces = cut_at(chosen)
        if all(map(fits, _in_builds(pieces))):
            yield pieces


def _costs_of_ending(trial: Trial, order: list[int]) -> list[float]:
    """For each node: how many tensors would cross to the next piece, if one ended there."""
    graph, facts = trial.graph, trial.expected.facts
    allowed = {name for name in graph.written_by(order) if graph.can_mark(name) and name in facts}
    costs: list[float] = []
    for index, live in zip(order, live_tensors(graph, order, allowed), strict=True):
        if not allowed.issuperset(graph.writes[index]):
            costs.append(math.inf)
        elif len(graph.readers(index)) > 1:  # Such a tensor is most often written out anyway.
            costs.append(len(live) - 0.5)
        else:
            costs.append(len(live))
    return costs


def _cheapest_ends(costs: Sequence[float], length: int) -> list[int]:
    """Each piece has from half to one and a half times `length` nodes."""
    ends = [-1]
    while ends[-1] + length + length // 2 < len(costs) - 1:
        ends.append(_cheapest(costs, ends[-1] + length, length // 2))
    return ends[1:]


def _between_ends(costs: Sequence[float], ends: Sequence[int]) -> list[int]:
    bounds = itertools.pairwise([0, *ends, len(costs) - 1])
    return [_cheapest(costs, (start + stop) // 2, (stop - start) // 6) for start, stop in bounds]


def _cheapest(costs: Sequence[float], middle: int, leeway: int) -> int:
    places = range(middle - leeway, middle + leeway + 1)
    return min(places, key=lambda place: (costs[place], abs(place - middle)))


def _in_builds(pieces: Sequence[frozenset[int]]) -> list[Sequence[frozenset[int]]]:
    bounds = (len(pieces) * number // _BUILDS for number in range(_BUILDS + 1))
    return [pieces[start:stop] for start, stop in itertools.pairwise(bounds) if start < stop]


def _between(trial: Trial, pieces: Sequence[frozenset[int]]) -> list[str]:
    return [name for piece in pieces for name in trial.leaving(piece)]


def _handed(trial: Trial, pieces: Sequence[frozenset[int]]) -> set[str]:
    graph = trial.graph
    reads = ((name, piece) for piece in pieces for name in graph.read_by(piece))
    outside = {name for name, piece in reads if graph.producer.get(name) not in piece}
    return {n for n in outside & graph.producer.keys() if graph.producer[n] not in graph.literals}


def _apart(trial: Trial, pieces: Sequence[frozenset[int]]) -> Trial | None:
    """One build, in which each piece has inputs and outputs of its own."""
    ends = filter(trial.graph.can_mark, _between(trial, pieces))
    return trial.cut(frozenset().union(*pieces), ends, _handed(trial, pieces))
