"""One fault of the engine's that makes many places wrong, as in every layer of a model.

A place counts if it is wrong when cut out, and also among its neighbours. Only one place of a
pattern is searched for and proven.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bisect_trt.diagnose.classify.wrong_values import WrongValues
from bisect_trt.diagnose.locate.builds import is_right
from bisect_trt.diagnose.locate.hiding import hiders_of_a_cut
from bisect_trt.diagnose.reduce import alike
from bisect_trt.diagnose.reduce.alike import Place
from bisect_trt.diagnose.reduce.isolate import Cut
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.trial import Trial

# How many of its traits a place shares with the first, from all of them to none.
_TWIN, _OTHER_SIZES, _OTHER_ATTRIBUTES, _OTHER_TYPES = 3, 2, 1, 0


@dataclass(frozen=True, eq=False)
class Pattern:
    """Wrong places with the same operators, linked in the same way. The search found the first."""

    cuts: dict[Place, Cut]

    @classmethod
    def of(cls, trial: Trial, fault: WrongValues, taken: Collection[int]) -> Pattern | None:
        """Other places are looked for only if this one is not all that is wrong."""
        cut, proof = fault.isolated, fault.proof
        if cut is None or proof.widened:
            return None
        first = Place.of(cut.part, cut.trial)
        if not (proof.remaining or proof.more_upstream):
            return cls({first: cut})
        wrong = _wrong_when_cut_out(trial, first, alike.lookalikes(trial, first, taken))
        if not fault.about.rate:  # Then a race may stand beside a steady fault.
            wrong = {p: other for p, other in wrong.items() if bool(other.rate) == bool(cut.rate)}
        shown = _wrong_among_neighbours(trial, list(wrong), alike.nodes_of([first, *wrong]))
        return cls({first: cut, **{place: wrong[place] for place in shown}})

    @property
    def places(self) -> list[Place]:
        return list(self.cuts)

    @functools.cached_property
    def hiders(self) -> tuple[str, ...]:
        """Each of these marks cures the first place's cut."""
        return hiders_of_a_cut(self.cuts[self.places[0]].trial)

    def resembles(self, other: Pattern) -> bool:
        """One bug's cuts can come out differently. They still have their cure in common."""
        graph = self.cuts[self.places[0]].trial.graph
        ours, theirs = (
            {graph.nodes[index].op_type for index in each.places[0].order} for each in (self, other)
        )
        if 2 * len(ours & theirs) < len(ours | theirs):  # Most of their operators differ.
            return False
        cures = {alike.wiring(graph, name)[:2] for name in self.hiders}
        return any(alike.wiring(graph, name)[:2] in cures for name in other.hiders)


def in_all_places(fault: WrongValues, patterns: Sequence[Pattern], whole: Trial) -> WrongValues:
    places = tuple(place for pattern in patterns for place in pattern.places)
    if len(places) == 1:
        return fault
    nodes = alike.nodes_of(places)
    return dataclasses.replace(fault, nodes=nodes, places=places, whole=whole, hiders=())


def hiders_in_all_places(
    trial: Trial, patterns: Sequence[Pattern], symptom: Symptom, *, other_faults: bool
) -> tuple[str, ...]:
    """A mark in every place, if one whole build shows that they cure the model together."""
    for hiders in zip(*(pattern.hiders for pattern in patterns), strict=False):
        marks = [
            mark
            for pattern, name in zip(patterns, hiders, strict=True)
            for mark in alike.in_every_place(trial.graph, [name], pattern.places[0], pattern.places)
        ]
        match = trial.observe(marks).match(symptom)
        # Beside another fault, a cure only changes the symptom. So does any run of a race.
        changed = match is Match.CHANGED and other_faults and not trial.repeats.comes_and_goes
        if match is Match.GONE or changed:
            return tuple(marks)
    return ()


def _wrong_when_cut_out(trial: Trial, first: Place, others: list[Place]) -> dict[Place, Cut]:
    """Takes in ever less similar places.

    Two wrong nodes with one operator may well have two causes. So a lone node's likes count only
    while none that is as similar is right, sizes aside. A race hangs on timing, and there a place
    that is right says nothing.
    """
    is_lone = len(first.order) == 1 and not trial.repeats.comes_and_goes
    traits = {place: _traits(trial, place) for place in (first, *others)}
    untried = {place: place.cut for place in others if place.cut}
    cuts: dict[Place, Cut] = {}
    for shared in (_TWIN, _OTHER_SIZES, _OTHER_ATTRIBUTES, _OTHER_TYPES):
        like = [place for place in untried if traits[place][:shared] == traits[first][:shared]]
        trial.prefetch(untried[place].asked() for place in like)
        wrong, some_are_right = {}, False
        for place in like:
            cut = untried.pop(place)
            seen = cut.observe()
            if seen.symptom:
                wrong[place] = Cut(place.part, cut, seen)
            elif is_lone and seen.comparisons and is_right(seen):
                if shared != _OTHER_SIZES:
                    return cuts
                some_are_right = True
        cuts.update(wrong)
        if some_are_right:
            break
    return cuts


def _wrong_among_neighbours(
    trial: Trial, places: list[Place], everywhere: Collection[int]
) -> list[Place]:
    """One place answers for all that have the same operators around their results."""
    graph = trial.graph
    groups: dict[object, list[Place]] = {}
    for place in places:
        ends = tuple(alike.wiring(graph, name) for name in trial.leaving(place.order))
        groups.setdefault(ends, []).append(place)
    cuts = [alike.among_neighbours(trial, group[0].order, everywhere) for group in groups.values()]
    trial.prefetch(cut.asked() for cut in cuts if cut)
    shown = set()
    for group, cut in zip(groups.values(), cuts, strict=True):
        if cut and cut.observe().symptom:
            shown.update(group)
    return [place for place in places if place in shown]


def _traits(trial: Trial, place: Place) -> list[object]:
    """What an engine picks a kernel by, besides the operators. The weightiest comes first."""
    graph, facts = trial.graph, trial.expected.facts
    reads = [name for index in place.order for name in graph.reads[index]]
    sizes = {
        name: tuple(graph.initializers[name].dims) for name in reads if name in graph.initializers
    }
    return [
        [(graph.element_type(n), graph.producer.get(n) in graph.quantizers) for n in reads],
        [sorted(map(str, graph.nodes[index].attribute)) for index in place.order],
        [facts[name].shape if name in facts else sizes.get(name) for name in reads],
    ]
