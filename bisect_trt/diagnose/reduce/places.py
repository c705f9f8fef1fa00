"""One fault of the engine's that makes many places wrong, as in every layer of a model.

Two wrong nodes with one operator may still have two causes. They count as one only if the model
holds no place like them that is right. A race is the exception: it hangs on timing, so a place
that does not show it says nothing of the others.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from bisect_trt.diagnose.classify.wrong_values import WrongValues
from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.locate.builds import is_right
from bisect_trt.diagnose.prove import Standing, prove
from bisect_trt.diagnose.reduce import alike
from bisect_trt.diagnose.reduce.alike import Place
from bisect_trt.diagnose.reduce.isolate import Cut
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.trial import Observation, Trial


@dataclass(eq=False)
class Places:
    """The places of one pattern, each of which is wrong when it is cut out."""

    trial: Trial
    cuts: dict[Place, Cut]
    untried: list[Place]
    shown: list[Place] = field(default_factory=list)  # Those that are wrong in the model too.
    fault: WrongValues | None = None  # Of them all, once one is shown.

    @classmethod
    def of(cls, trial: Trial, fault: WrongValues, taken: Collection[int]) -> Places | None:
        """Takes in ever less similar places, for as long as none of them is right."""
        if fault.isolated is None or fault.proof.widened:
            return None
        first = Place.of(fault.isolated.part, fault.isolated.trial)
        others = alike.lookalikes(trial, first, taken)
        traits = {place: _traits(trial, place) for place in (first, *others)}
        cuts = {first: fault.isolated}
        by_model = fault.about.rate
        race = trial.repeats.comes_and_goes if by_model else bool(fault.isolated.rate)
        for depth in [0] if race else reversed(range(len(traits[first]) + 1)):
            like = [
                p for p in others if p not in cuts and traits[p][:depth] == traits[first][:depth]
            ]
            if (wrong := _all_wrong(like, race)) is None:
                break
            cuts.update((p, cut) for p, cut in wrong.items() if by_model or race == bool(cut.rate))
        return cls(trial, cuts, [p for p in others if p in cuts]) if len(cuts) > 1 else None

    def place_of(self, fault: WrongValues) -> Place | None:
        return next((place for place in self.cuts if place.part.nodes == fault.nodes), None)

    def next_fault(
        self, trial: Trial, seen: Observation, symptom: Symptom, about: Circumstances
    ) -> WrongValues | None:
        """The earliest place in this trial that the proof does not acquit."""
        for place in [place for place in self.untried if place.part.nodes <= trial.nodes]:
            trial.listener.step("prove")
            self.untried.remove(place)
            cut, nodes = self.cuts[place], place.part.nodes
            proof = prove(trial, symptom, nodes, cut.values, cut.part.keep)
            if proof.standing in (Standing.CAUSE, Standing.MASKED):
                return WrongValues.of(seen, proof, cut, cut.target, about)
        return None

    def add(self, place: Place, fault: Fault | None = None) -> Iterator[WrongValues]:
        """The first place comes with its classified fault, and the others join that."""
        self.shown.append(place)
        if self.fault is None and isinstance(fault, WrongValues):
            self.fault = fault
        elif self.fault:
            yield self._everywhere(())

    def finish(self, symptom: Symptom, other_faults: bool) -> Iterator[WrongValues]:
        """Counts the places that the others cover or drown, and tries the marks in all at once."""
        if self.fault is None:
            return
        trial, everywhere = self.trial, alike.nodes_of(self.cuts)
        for place in [place for place in self.cuts if place not in self.shown]:
            near = alike.among_neighbours(trial, place.order, everywhere)
            if near is not None and near.observe().symptom:
                yield from self.add(place)
        race, known = trial.repeats.comes_and_goes, self.fault.hiders
        tries = [known] if known else [[name] for name in self.fault.hiders_of_cut]
        for hiders in tries if len(self.shown) > 1 else ():
            marks = alike.in_every_place(trial.graph, hiders, self.shown[0], self.shown)
            match = trial.observe(marks).match(symptom)
            if match is Match.GONE or (match is Match.CHANGED and other_faults and not race):
                yield self._everywhere(tuple(marks))
                return

    def _everywhere(self, hiders: tuple[str, ...]) -> WrongValues:
        assert self.fault is not None
        fault = dataclasses.replace(self.fault, nodes=alike.nodes_of(self.shown), hiders=hiders)
        return dataclasses.replace(fault, places=tuple(self.shown), whole=self.trial)


def _all_wrong(places: list[Place], race: bool) -> dict[Place, Cut] | None:
    """None at the first place that is right. One that gives no answer is left out."""
    cuts = {}
    for place in places:
        if place.cut is None:
            continue
        observation = place.cut.observe()
        if observation.symptom:
            cuts[place] = Cut(place.part, place.cut, observation)
        elif not race and observation.comparisons and is_right(observation):
            return None
    return cuts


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
