"""For a model with wrong outputs: finds one fault after another, putting each right."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from bisect_trt.diagnose.classify.overflows import widen_all
from bisect_trt.diagnose.classify.race import follow_race
from bisect_trt.diagnose.classify.wrong_values import WrongValues, classify
from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.hunt import hunt, set_aside
from bisect_trt.diagnose.locate.locator import Lead
from bisect_trt.diagnose.locate.races import has_blocks
from bisect_trt.diagnose.prove import Standing, prove, without_fault
from bisect_trt.diagnose.reduce.alike import nodes_of
from bisect_trt.diagnose.reduce.places import Places
from bisect_trt.errors import InconclusiveError
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.trial import Observation, Trial

_MOST_FAULTS = 10
_Kind = TypeVar("_Kind", bound=Fault)


def find_wrong_values(
    trial: Trial, seen: Observation, about: Circumstances, first: Iterable[Lead] = ()
) -> Iterator[Fault]:
    again = trial.expected.ask(seen.symptom.wrong, Question()).tensors
    if any(found.wrong for found in trial.expected.judge(again).values()):
        raise stops.unsteady_reference()
    overflows, trial, seen = widen_all(trial, seen, about)
    yield from overflows
    leads: Iterable[Lead] | None = first
    race = None
    if seen.symptom and trial.repeats.runs_differ and has_blocks(trial):
        race, leads = yield from follow_race(trial, seen, about)
    beside = trial.repeats.comes_and_goes and not about.rate  # Another fault is in every run.
    if seen.symptom and (leads is not None or beside):
        for fault in _Search(trial, about, overflows).run(seen, leads or ()):
            yield fault
            if race and not race.withdrawn and (fault.rate or not beside):  # This says more.
                yield (race := replace(race, withdrawn=True))


class _Search:
    """Invariant: each pending trial is wrong in a way that no fault in hand accounts for."""

    def __init__(self, whole: Trial, about: Circumstances, earlier: Iterable[Fault]) -> None:
        self.whole, self.about = whole, about
        self.faults = {fault.identity: fault for fault in earlier}
        self.masked: list[WrongValues] = []  # Putting one of these right changed nothing.
        self.found: list[frozenset[int]] = []
        self.patterns: list[Places] = []
        self.aside: dict[frozenset[int], Fault | str] = {}  # Nodes that are not the cause.

    def run(self, observation: Observation, leads: Iterable[Lead]) -> Iterator[Fault]:
        try:
            yield from self._one_by_one(observation, leads)
        except InconclusiveError:
            yield from self._still_aside()
            raise
        yield from self._still_aside()

    def _still_aside(self) -> Iterator[Fault]:
        """Nodes that were set aside beside another fault may have been proven since."""
        named = {index for fault in self.faults.values() for index in fault.nodes}
        for nodes, aside in self.aside.items():
            if isinstance(aside, str):
                if not nodes <= named:
                    self.whole.listener.warn(aside)
            elif named.isdisjoint(nodes):
                named |= nodes
                yield aside

    def _one_by_one(self, observation: Observation, leads: Iterable[Lead]) -> Iterator[Fault]:
        pending = [(self.whole, observation, observation.symptom, True)]
        count = len(self.faults)
        while pending:
            trial, seen, symptom, users_outputs = pending.pop()
            trial, seen, symptom = self._put_right(
                trial.repeating(self.whole.repeats), seen, symptom
            )
            if not symptom:
                continue
            known = (each.next_fault(trial, seen, symptom, self.about) for each in self.patterns)
            if not (fault := next(filter(None, known), None)) and count >= _MOST_FAULTS:
                raise stops.too_many_faults(_MOST_FAULTS)
            if not (fault := fault or hunt(trial, seen, symptom, self.about, leads, self.aside)):
                raise stops.no_node_shown(symptom)
            pattern = next((each for each in self.patterns if each.place_of(fault)), None)
            count, leads = count + (pattern is None or fault.nodes in self.found), []
            if (proof := fault.proof).cured is not None:  # It may have uncovered a race.
                self.whole = self.whole.repeating(proof.cured.repeats)
            yield from self._take(fault, pattern, users_outputs)

            if proof.cured is not None and proof.remaining:
                pending.append((proof.cured, proof.cured.observe(), proof.remaining, users_outputs))
            if proof.more_upstream and (above := _upstream(fault)):
                pending.append((*above, above[1].symptom, False))
        for pattern in self.patterns:
            yield from self._kept(pattern.finish(observation.symptom, len(self.faults) > 1))
        for fault in self.masked:
            if not any(fault.nodes <= other.nodes for other in self.faults.values()):
                yield from self._unmask(fault)
        if not self.faults:
            raise stops.none_tied_to_outputs()
        if self.about.unsteady and any(fault.rate for fault in self.faults.values()):
            steady = replace(self.about, unsteady=False)  # The race is why the runs differ.
            faults = [each for each in self.faults.values() if isinstance(each, WrongValues)]
            yield from self._kept(replace(each, about=steady) for each in faults)

    def _take(self, fault: WrongValues, pattern: Places | None, users: bool) -> Iterator[Fault]:
        """Classifies a new fault, or adds it to the one that it repeats."""
        proof, is_new = fault.proof, fault.nodes not in self.found
        self.found.append(fault.nodes)
        if pattern is None and is_new and (proof.remaining or proof.more_upstream):
            taken = nodes_of(place for each in self.patterns for place in each.cuts)
            if pattern := Places.of(self.whole, fault, taken.union(*self.found)):
                self.patterns.append(pattern)
        if proof.standing is Standing.MASKED:
            self.masked.append(fault)
        elif is_new:
            # Upstream of another fault we compare at tensors of our own choosing, which are marks.
            own = not set(fault.trial.outputs).isdisjoint(fault.trial.graph.written_by(fault.nodes))
            if pattern is None or not pattern.shown:
                yield from self._kept(classify(replace(fault, through_mark=own and not users)))
            if pattern and (place := pattern.place_of(fault)):
                yield from self._kept(pattern.add(place, self.faults.get(fault.identity, fault)))

    def _kept(self, faults: Iterable[_Kind]) -> Iterator[_Kind]:
        for fault in faults:
            self.faults[fault.identity] = fault
            self.whole = self.whole.repeating(self.whole.repeats.after(fault.rate))
            yield fault

    def _put_right(
        self, trial: Trial, seen: Observation, symptom: Symptom
    ) -> tuple[Trial, Observation, Symptom]:
        """A fault that was found in another trial may reach this one's outputs by another path."""
        cured = trial
        for nodes in self.found if symptom else ():
            if nodes <= cured.nodes and not nodes <= cured.experiment.widened:
                cured = without_fault(cured, nodes)[0] or cured
        if cured is trial or (after := cured.observe()).outcome.failed:
            return trial, seen, symptom
        return cured, after, after.symptom.within(symptom)

    def _unmask(self, fault: WrongValues) -> Iterator[Fault]:
        """Another fault gave the same symptom. With all others put right, this must show alone."""
        alone: Trial | None = self.whole
        for other in (*self.faults.values(), *self.masked):
            if alone and other.nodes != fault.nodes and other.nodes <= alone.nodes:
                alone = without_fault(alone, other.nodes)[0]
        cut = fault.isolated
        if alone and cut and fault.nodes <= alone.nodes and (seen := alone.observe()).symptom:
            proof = prove(alone, seen.symptom, fault.nodes, cut.values, cut.part.keep)
            if proof.standing is Standing.CAUSE:
                shown = replace(fault, trial=alone, observation=seen, proof=proof)
                yield from self._kept(classify(shown))
                return
        self.aside[fault.nodes] = set_aside(fault.proof, cut, notes.masked(fault.target))


def _upstream(fault: WrongValues) -> tuple[Trial, Observation] | None:
    """The part of the trial that a splice at this fault cuts off, if it is wrong."""
    trial, graph = fault.trial, fault.trial.graph
    read = (n for n in graph.read_by(fault.nodes) if n not in trial.given and graph.can_mark(n))
    inputs = tuple(name for name in read if graph.producer[name] not in fault.nodes)
    # To mark an input that leads to another could hide the fault.
    inner = set(graph.read_by(graph.ancestors(inputs, trial.given, by_value=True)))
    for ends in dict.fromkeys((inputs, tuple(name for name in inputs if name not in inner))):
        above = trial.cut(graph.ancestors(ends, trial.given), ends)
        if above and (seen := above.observe()).symptom:
            return above, seen
    return None
