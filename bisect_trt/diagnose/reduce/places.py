"""One fault of the engine's that makes many places wrong, as in every layer of a model.

Two wrong nodes with one operator may still have two causes. They count as one only if the model
holds no place like them that is right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field

from bisect_trt.diagnose.explain import describe, wording
from bisect_trt.diagnose.hunt import Culprit
from bisect_trt.diagnose.locate.locator import Locator
from bisect_trt.diagnose.prove import Standing, prove
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reduce import alike
from bisect_trt.diagnose.reduce.alike import Place
from bisect_trt.diagnose.reduce.isolate import Cut
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.trial.trial import Observation, Trial


@dataclass(eq=False)
class Places:
    """The places of one pattern, each of which is wrong when it is cut out."""

    trial: Trial
    cuts: dict[Place, Cut]
    untried: list[Place]
    shown: list[Place] = field(default_factory=list)  # Those that are wrong in the model too.
    number: int | None = None  # Of their case, once there is one.
    _hiders: tuple[str, ...] = ()  # The first shown place's.

    @classmethod
    def of(cls, trial: Trial, culprit: Culprit, taken: Collection[int]) -> Places | None:
        """Takes in ever less similar places, for as long as none of them is right."""
        if culprit.cut is None or culprit.proof.widened:
            return None
        first = Place.of(culprit.cut.part, culprit.cut.trial)
        others = alike.lookalikes(trial, first, taken)
        traits = {place: _traits(trial, place) for place in (first, *others)}
        cuts = {first: culprit.cut}
        for depth in reversed(range(len(traits[first]) + 1)):
            like = [
                p for p in others if p not in cuts and traits[p][:depth] == traits[first][:depth]
            ]
            if (wrong := _all_wrong(like)) is None:
                break
            cuts.update(wrong)
        return cls(trial, cuts, [p for p in others if p in cuts]) if len(cuts) > 1 else None

    def place_of(self, culprit: Culprit) -> Place | None:
        return next((place for place in self.cuts if place.part.nodes == culprit.nodes), None)

    def next_culprit(
        self, trial: Trial, observation: Observation, symptom: Symptom
    ) -> Culprit | None:
        """The earliest place in this trial that the proof does not acquit."""
        for place in [place for place in self.untried if place.part.nodes <= trial.nodes]:
            trial.context.listener.step("prove")
            self.untried.remove(place)
            cut, nodes = self.cuts[place], place.part.nodes
            proof = prove(trial, symptom, nodes, cut.values, cut.part.keep)
            if proof.standing in (Standing.CAUSE, Standing.MASKED):
                locator = Locator(trial, symptom)
                return Culprit(trial, observation, symptom, nodes, cut, proof, locator, cut.target)
        return None

    def add(self, place: Place, record: Record) -> None:
        """The first place is that of the latest case, and the others join it."""
        if self.number is None:
            self.number, self._hiders = len(record.faults) - 1, record.faults[-1].finding.hidden_by
        self.shown.append(place)
        if len(self.shown) > 1:
            self._amend(record, ())

    def finish(self, symptom: Symptom, record: Record) -> None:
        """Counts the places that the others cover or drown, and tries the marks in all at once."""
        if self.number is None:
            return
        trial, everywhere = self.trial, alike.nodes_of(self.cuts)
        for place in [place for place in self.cuts if place not in self.shown]:
            near = alike.among_neighbours(trial, place.order, everywhere)
            if near is not None and near.observe().symptom:
                self.add(place, record)
        marks = alike.in_every_place(trial.graph, self._hiders, self.shown[0], self.shown)
        if marks and len(self.shown) > 1:
            match = trial.observe(marks).match(symptom)
            if match is Match.GONE or (match is Match.CHANGED and len(record.faults) > 1):
                self._amend(record, tuple(marks))

    def _amend(self, record: Record, hiders: tuple[str, ...]) -> None:
        assert self.number is not None
        fault, nodes = record.faults[self.number], alike.nodes_of(self.shown)
        infos = describe.node_infos(self.trial, nodes, alike.support_of(self.shown))
        finding = dataclasses.replace(fault.finding, nodes=infos, hidden_by=hiders)
        record.faults[self.number] = dataclasses.replace(fault, finding=finding, nodes=nodes)
        places = describe.pattern_in_places(self.trial, self.shown)
        record.amend(
            self.number, **wording.of_divergence(finding, self.trial.context.engine, places)
        )


def _all_wrong(places: list[Place]) -> dict[Place, Cut] | None:
    """None at the first place that is right. One that gives no answer is left out."""
    cuts = {}
    for place in places:
        if place.cut is None:
            continue
        observation = place.cut.observe()
        if observation.symptom:
            cuts[place] = Cut(place.part, place.cut, observation)
        elif observation.comparisons and all(
            each.right for each in observation.comparisons.values()
        ):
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
