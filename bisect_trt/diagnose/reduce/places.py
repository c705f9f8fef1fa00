"""One fault of the engine's that makes many places wrong, as in every layer of a model.

A place counts if it is wrong when cut out, has the first one's cure, and is also wrong among its
neighbours. Only one place of a pattern is searched for and proven.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx

from bisect_trt.diagnose.classify.wrong_values import WrongValues
from bisect_trt.diagnose.locate.builds import is_right
from bisect_trt.diagnose.locate.hiding import hiders_of_a_cut, single_hiders
from bisect_trt.diagnose.locate.stretches import can_hide_a_large_fault
from bisect_trt.diagnose.prove import Standing
from bisect_trt.diagnose.reduce import alike
from bisect_trt.diagnose.reduce.alike import Place
from bisect_trt.diagnose.reduce.isolate import Cut
from bisect_trt.numerics.contenders import picks_of
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.thresholds import PART_OF_AN_ERROR
from bisect_trt.trial import Trial

# How many of its traits a place shares with the first, from all of them to none.
_TWIN, _OTHER_SIZES, _OTHER_ATTRIBUTES, _OTHER_TYPES = 3, 2, 1, 0


@dataclass(frozen=True, eq=False)
class Pattern:
    """Wrong places with the same operators, linked in the same way. The search found the first."""

    cuts: dict[Place, Cut]

    @classmethod
    def of(cls, trial: Trial, fault: WrongValues, taken: Collection[int]) -> Pattern | None:
        """Other places are looked for unless the outputs show that there are none."""
        cut, proof = fault.isolated, fault.proof
        if cut is None or proof.widened:
            return None
        is_whole = fault.trial.nodes == trial.nodes  # No earlier fault's splice has cut any off.
        has_more = proof.remaining or proof.more_upstream
        is_all = is_whole and not has_more and not can_hide_a_large_fault(trial)
        # A remedy goes to all like places anyway, but a masked place is proven by the others.
        if is_all or (fault.about.to_cure and proof.standing is not Standing.MASKED):
            return cls({Place.of(cut.part, cut.trial): cut})
        pattern = cls.around(trial, cut, taken, is_race=bool(fault.about.rate))
        others = pattern.places[1:]
        if others and proof.standing is Standing.MASKED:
            if not pattern.is_wrong_in_first_place(trial):  # Our own mark made it wrong.
                return cls({place: pattern.cuts[place] for place in others})
        return pattern

    @classmethod
    def around(cls, trial: Trial, cut: Cut, taken: Collection[int], *, is_race: bool) -> Pattern:
        first = Place.of(cut.part, cut.trial)
        wrong = _wrong_when_cut_out(trial, first, alike.lookalikes(trial, first, taken))
        if not is_race:  # Then a race may stand beside a steady fault.
            wrong = {p: other for p, other in wrong.items() if bool(other.rate) == bool(cut.rate)}
        if wrong and not trial.repeats.comes_and_goes:
            wrong = _with_the_same_cure(first, cut, wrong)
        cuts = {first: cut, **wrong}
        near = {place: _among_neighbours(trial, place, cuts) for place in wrong}
        trial.prefetch(each.asked() for each in near.values() if each)
        shown = [place for place in wrong if _shows_there(wrong[place], near[place])]
        return cls({place: cuts[place] for place in (first, *shown)})

    def is_wrong_in_first_place(self, trial: Trial) -> bool:
        """Whether the first place is wrong among its neighbours too. No proof has shown it yet."""
        first = self.places[0]
        return _shows_there(self.cuts[first], _among_neighbours(trial, first, self.cuts))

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
        firsts = (self.places[0].order, other.places[0].order)
        ours, theirs = (Counter(graph.nodes[index].op_type for index in each) for each in firsts)
        if not (ours <= theirs or theirs <= ours):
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
            observed = cut.observe()
            if observed.symptom:
                wrong[place] = Cut(place.part, cut, observed)
            elif is_lone and observed.comparisons and is_right(observed):
                if shared == _TWIN and _is_wrong_on_inputs_of(first, cut):
                    continue
                if shared != _OTHER_SIZES:
                    return cuts
                some_are_right = True
        cuts.update(wrong)
        if some_are_right:
            break
    return cuts


def _with_the_same_cure(first: Place, cut: Cut, others: dict[Place, Cut]) -> dict[Place, Cut]:
    """If a mark cures the first place, a place that the like mark leaves wrong has another bug."""
    hider = next(single_hiders(cut.trial), None)
    if hider is None:
        return others
    graph = cut.trial.graph
    marks = {place: alike.in_every_place(graph, [hider], first, [place]) for place in others}
    cut.trial.prefetch(others[place].trial.asked(marks[place]) for place in others)
    return {
        place: other
        for place, other in others.items()
        if not other.trial.observe(marks[place]).symptom
    }


def _is_wrong_on_inputs_of(first: Place, twin: Trial) -> bool:
    """A bug that needs certain values leaves some of its places right on this input."""
    values = list(first.cut.experiment.feeds.values()) if first.cut else []
    own = twin.experiment.feeds
    if [value.shape for value in values] != [value.shape for value in own.values()]:
        return False
    return bool(twin.but(feeds=dict(zip(own, values, strict=True))).observe().symptom)


def _among_neighbours(trial: Trial, place: Place, places: Iterable[Place]) -> Trial | None:
    """Other places stay out, and so do decisions, which could hide its error.

    One such node comes in if nothing else reads the place's result.
    """
    graph, others = trial.graph, set(alike.nodes_of(places))
    others.update(index for index in trial.nodes if _hides_errors(graph.nodes[index]))
    for name in trial.leaving(place.order):
        readers = [index for index in graph.consumers.get(name, ()) if index not in place.order]
        if others.issuperset(readers):
            others.difference_update(readers[:1])
    return alike.among_neighbours(trial, place.order, others)


def _hides_errors(node: onnx.NodeProto) -> bool:
    return node.op_type == "Where" or picks_of(node) is not None


def _shows_there(cut: Cut, near: Trial | None) -> bool:
    """Whether the cut's own wrong values show in what is wrong among its neighbours."""
    if near is None or not (symptom := near.observe().symptom):
        return False
    if cut.trial.repeats.runs_differ:  # Then no two wrong runs need be alike.
        return True
    replay = near.replay(cut.values)
    if replay.match(symptom) is Match.SAME:
        return True
    # A neighbour may have a bug of its own. Then these values still bring back part of the error.
    return any(
        wrong.offset(replay.tensors[name]) < PART_OF_AN_ERROR * wrong.offset(wrong.expected)
        for name, wrong in symptom.wrong.items()
        if wrong.distinctive and name in replay.symptom.wrong
        if replay.tensors[name].shape == wrong.actual.shape == wrong.expected.shape
    )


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
