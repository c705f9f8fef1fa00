"""For a model with wrong outputs: finds one fault after another, putting each right."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace

from bisect_trt.diagnose.classify.overflows import widen_all
from bisect_trt.diagnose.classify.race import Race, follow_race
from bisect_trt.diagnose.classify.wrong_values import WrongValues, classify
from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.find_cause import fault_or_warning, find_cause
from bisect_trt.diagnose.locate.lead import Lead
from bisect_trt.diagnose.locate.races import has_blocks
from bisect_trt.diagnose.prove import Standing, prove, without_fault
from bisect_trt.diagnose.reduce.alike import like_nodes
from bisect_trt.diagnose.reduce.places import Pattern, hiders_in_all_places, in_all_places
from bisect_trt.errors import InconclusiveError
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.trial import Observation, Trial

_MOST_FAULTS = 10


class _Ends(enum.Enum):
    """Where a trial is compared. All but the user's outputs are marks, which can make a fault."""

    OUTPUTS = enum.auto()
    UPSTREAM = enum.auto()  # Before a fault whose proof has shown that more is wrong there.
    BETWEEN_PLACES = enum.auto()  # Nothing shows that the user's build is wrong there.


_Pending = tuple[Trial, Observation, Symptom, _Ends]


def find_wrong_values(
    trial: Trial, observed: Observation, about: Circumstances, first: Iterable[Lead] = ()
) -> Iterator[Fault]:
    again = trial.expected.ask(observed.symptom.wrong, Question()).tensors
    if any(found.wrong for found in trial.expected.judge(again).values()):
        raise stops.unsteady_reference()
    overflows, trial, observed = widen_all(trial, observed, about)
    yield from overflows
    if observed.symptom:
        yield from _WrongValueSearch(trial, about, overflows).run(observed, first)


class _WrongValueSearch:
    """Invariant: each pending trial is wrong in a way that no fault in hand accounts for."""

    def __init__(self, whole: Trial, about: Circumstances, earlier: Iterable[Fault]) -> None:
        self.whole, self.about = whole, about
        self.faults = {fault.identity: fault for fault in earlier}
        self.patterns: dict[object, list[Pattern]] = {}  # By the identity of their fault.
        self.found: list[list[frozenset[int]]] = []  # For each search, the places that it led to.
        self.masked: list[tuple[WrongValues, Pattern | None]] = []  # Curing one changed nothing.
        self.unproven: dict[frozenset[int], Fault | str] = {}  # Wrong, but not shown to matter.
        self.race: Race | None = None  # The latest, as far as comparing runs has placed it.
        self.beside_a_race = whole.repeats.comes_and_goes and not about.rate

    def run(self, observation: Observation, leads: Iterable[Lead]) -> Iterator[Fault]:
        try:
            yield from self._one_by_one(observation, leads)
            for fault, pattern in self.masked:
                if not any(fault.nodes <= other.nodes for other in self.faults.values()):
                    yield from self._prove_alone(fault, pattern)
            if not self.faults and not self.race:
                raise stops.none_tied_to_outputs()
            yield from self._complete_faults(observation.symptom)
        except InconclusiveError:
            yield from self._report_unproven()
            raise
        yield from self._report_unproven()

    def _one_by_one(self, observation: Observation, first: Iterable[Lead]) -> Iterator[Fault]:
        pending = [(self.whole, observation, observation.symptom, _Ends.OUTPUTS)]
        earlier = len(self.faults)
        while pending:
            trial, observed, symptom, ends = pending.pop()
            trial = trial.repeating(self.whole.repeats)
            trial, observed, symptom = self._without_known_faults(trial, observed, symptom)
            if not symptom:
                continue
            if earlier + len(self.found) >= _MOST_FAULTS:
                raise stops.too_many_faults(_MOST_FAULTS)
            leads = yield from self._first_leads(trial, observed, first)
            if leads is None:
                continue
            fault = find_cause(trial, observed, symptom, self.about, leads, self.unproven)
            if fault is None:
                raise stops.no_node_shown(symptom)
            proof = fault.proof
            if proof.cured is not None:  # It may have uncovered a race.
                self.whole = self.whole.repeating(proof.cured.repeats)
            at_the_end = not set(trial.outputs).isdisjoint(trial.graph.written_by(fault.nodes))
            through_mark = ends is _Ends.BETWEEN_PLACES or (ends is _Ends.UPSTREAM and at_the_end)
            yield from self._add_fault(replace(fault, through_mark=through_mark))
            if self.about.to_cure and fault.identity in self.faults and self._recurs(fault):
                return  # A remedy in all its like places will show whether there is more.
            pending += self._left_by(fault, ends)

    def _left_by(self, fault: WrongValues, ends: _Ends) -> Iterator[_Pending]:
        """The parts of a fault's trial that are still wrong without it."""
        proof, places = fault.proof, self.found[-1]
        if places[1:] and not self.about.to_cure and not self._marks_cure_all(fault):
            if between := _between(fault.trial, places):
                yield *between, between[1].symptom, _Ends.BETWEEN_PLACES
        if proof.cured is not None and proof.remaining:
            yield proof.cured, proof.cured.observe(), proof.remaining, ends
        if proof.more_upstream and (above := _upstream(fault)):
            yield *above, above[1].symptom, _Ends.UPSTREAM

    def _marks_cure_all(self, fault: WrongValues) -> bool:
        """Whether a mark in each of its places makes the outputs right, so that it is alone."""
        patterns, symptom = self.patterns.get(fault.identity, ()), fault.proof.symptom
        return bool(hiders_in_all_places(fault.trial, patterns, symptom, other_faults=False))

    def _recurs(self, fault: WrongValues) -> bool:
        """Whether more is wrong, and the model has a place like this one."""
        proof, whole = fault.proof, self.whole
        if not (proof.remaining or proof.more_upstream) or proof.widened:
            return False
        return any(like_nodes(whole.graph, fault.nodes, whole.nodes))

    def _first_leads(
        self, trial: Trial, observed: Observation, given: Iterable[Lead]
    ) -> Generator[Fault, None, Iterable[Lead] | None]:
        """A race is followed by comparing runs. None if that has said all there is to say."""
        is_first = not self.found
        if not (trial.repeats.runs_differ and has_blocks(trial) and (is_first or self.about.rate)):
            return given if is_first else ()
        about = replace(self.about, to_cure=False) if self.beside_a_race else self.about
        self.race, leads = yield from follow_race(trial, observed, about)
        return (leads or ()) if self.beside_a_race else leads

    def _add_fault(self, fault: WrongValues) -> Iterator[Fault]:
        """Finds a fault's other places, and names it unless another fault masks it."""
        known = [nodes for places in self.found for nodes in places]
        is_masked = fault.proof.standing is Standing.MASKED
        if fault.nodes in known:
            self.found.append([fault.nodes])
            return
        if not is_masked:  # At once, in case the time runs out.
            yield from self._record(itertools.islice(classify(fault), 1))
        pattern = Pattern.of(self.whole, fault, fault.nodes.union(*known))
        places = [place.part.nodes for place in pattern.places] if pattern else []
        self.found.append(list(dict.fromkeys([fault.nodes, *places])))
        if not is_masked:
            yield from self._classify(fault, pattern)
            return
        self.masked.append((fault, pattern if fault.nodes in places else None))
        if pattern and places != [fault.nodes]:  # In a chain, only the last reaches the outputs.
            last = pattern.cuts[max(pattern.places, key=lambda place: place.order)]
            there = replace(fault, nodes=last.part.nodes, isolated=last, cut=last.trial)
            self.masked.append((replace(there, target=last.target), pattern))

    def _classify(self, fault: WrongValues, pattern: Pattern | None) -> Iterator[Fault]:
        """Classifies a fault. If it is an earlier one's bug again, it becomes part of that."""
        if pattern is None:
            yield from self._record(classify(fault))
            return
        has_similar_places = bool(pattern.places[1:]) or (
            self.about.to_cure and self._recurs(fault)
        )
        for named in classify(replace(fault, has_similar_places=has_similar_places)):
            yield from self._record([in_all_places(named, [pattern], self.whole)])
        for identity, patterns in self.patterns.items():
            same = self.faults[identity]
            if same.proven and named.proven and same.kind == named.kind:
                if isinstance(same, WrongValues) and patterns[0].resembles(pattern):
                    patterns.append(pattern)
                    joined = in_all_places(same, patterns, self.whole)
                    yield from self._record([joined, replace(named, withdrawn=True)])
                    return
        self.patterns[fault.identity] = [pattern]

    def _record(self, faults: Iterable[Fault]) -> Iterator[Fault]:
        for fault in faults:
            self.faults[fault.identity] = fault
            if fault.withdrawn:
                del self.faults[fault.identity]
            self.whole = self.whole.repeating(self.whole.repeats.after(fault.rate))
            yield fault
            if self.race and not self.race.withdrawn and self._is_the_race(fault):
                self.race = replace(self.race, withdrawn=True)  # The fault says more.
                yield self.race

    def _is_the_race(self, fault: Fault) -> bool:
        if fault.rate:
            return True
        if isinstance(fault, WrongValues) and fault.isolated:
            return fault.isolated.runs_differ
        return not self.beside_a_race

    def _without_known_faults(
        self, trial: Trial, observed: Observation, symptom: Symptom
    ) -> tuple[Trial, Observation, Symptom]:
        """A fault that was found in another trial may reach this one's outputs by another path."""
        if not symptom:
            return trial, observed, symptom
        cured = trial
        for places in self.found:
            left = [n for n in places if n <= cured.nodes and not n <= cured.experiment.widened]
            if left:
                cured = without_fault(cured, frozenset().union(*left))[0] or cured
        if cured is trial:
            return trial, observed, symptom
        after = cured.observe()
        if after.outcome.failed:
            return trial, observed, symptom
        return cured, after, after.symptom.within(symptom)

    def _prove_alone(self, fault: WrongValues, pattern: Pattern | None) -> Iterator[Fault]:
        """Another fault gave the same symptom. With all others put right, this must show alone."""
        alone: Trial | None = self.whole
        earlier = [[f.nodes] for f in self.faults.values() if not isinstance(f, WrongValues)]
        for places in (*earlier, *self.found):
            others = [nodes for nodes in places if nodes != fault.nodes]
            if alone and (left := [nodes for nodes in others if nodes <= alone.nodes]):
                alone = without_fault(alone, frozenset().union(*left))[0]
        cut = fault.isolated
        if alone and cut and fault.nodes <= alone.nodes and (observed := alone.observe()).symptom:
            proof = prove(alone, observed.symptom, fault.nodes, cut.values, cut.part.keep)
            if proof.standing is Standing.CAUSE:
                shown = replace(fault, trial=alone, observation=observed, proof=proof)
                yield from self._classify(replace(shown, through_mark=False), pattern)
                return
        self.unproven[fault.nodes] = fault_or_warning(fault.proof, cut, notes.masked(fault.target))

    def _complete_faults(self, symptom: Symptom) -> Iterator[Fault]:
        """Adds to the faults what can only be told once all of them are known."""
        if self.about.unsteady and any(fault.rate for fault in self.faults.values()):
            steady = replace(self.about, unsteady=False)  # The race is why the runs differ.
            faults = [each for each in self.faults.values() if isinstance(each, WrongValues)]
            for fault in faults:
                self.faults[fault.identity] = replace(fault, about=steady)
                yield self.faults[fault.identity]
        if self.about.to_cure:
            return
        for identity, patterns in self.patterns.items():
            named = self.faults[identity]
            if named.kind != "precision" and (patterns[1:] or patterns[0].places[1:]):
                others = len(self.faults) > 1
                marks = hiders_in_all_places(self.whole, patterns, symptom, other_faults=others)
                self.faults[identity] = replace(named, hiders=marks)
                yield self.faults[identity]

    def _report_unproven(self) -> Iterator[Fault]:
        """Tells of nodes that are wrong but unproven, unless a fault has since taken them in."""
        named = {index for fault in self.faults.values() for index in fault.nodes}
        for nodes, unproven in self.unproven.items():
            if isinstance(unproven, str):
                if not nodes <= named:
                    self.whole.listener.warn(unproven)
            elif named.isdisjoint(nodes):
                named |= nodes
                yield unproven


def _upstream(fault: WrongValues) -> tuple[Trial, Observation] | None:
    """The part of the trial that a splice at this fault cuts off, if it is wrong."""
    trial, graph = fault.trial, fault.trial.graph
    read = (n for n in graph.read_by(fault.nodes) if n not in trial.given and graph.can_mark(n))
    inputs = tuple(name for name in read if graph.producer[name] not in fault.nodes)
    # To mark an input that leads to another could hide the fault.
    inner = set(graph.read_by(graph.ancestors(inputs, trial.given, by_value=True)))
    for ends in dict.fromkeys((inputs, tuple(name for name in inputs if name not in inner))):
        above = trial.cut(graph.ancestors(ends, trial.given), ends)
        if above and (observed := above.observe()).symptom:
            return above, observed
    return None


def _between(trial: Trial, places: Sequence[frozenset[int]]) -> tuple[Trial, Observation] | None:
    """What lies between a fault's places, if it is wrong. Splices at the places cut it off."""
    graph, nodes = trial.graph, trial.nodes & frozenset().union(*places)
    below = graph.descendants(nodes) - nodes
    ends = [n for n in graph.read_by(nodes) if graph.producer.get(n) in below and graph.can_mark(n)]
    if not ends or trial.repeats.comes_and_goes:
        return None
    above = trial.cut(graph.ancestors(ends, trial.given), ends)
    between = above and without_fault(above, nodes & above.nodes)[0]
    if between and (observed := between.observe()).symptom:
        return between, observed
    return None
