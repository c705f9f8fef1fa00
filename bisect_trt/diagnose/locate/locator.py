"""Narrows the suspects by marking tensors.

Invariant: the target is a wrong tensor from which the error reaches an output, and the suspects
are the nodes from which it can be reached without passing a tensor seen to be right. What a marked
build shows is believed only while the symptom is still there. Marks that hide it or break the
build are found and never used again. All that comes out is a lead: the proof decides.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.locate import marks as choose
from bisect_trt.diagnose.locate.lead import Lead
from bisect_trt.diagnose.locate.unfused import look_unfused
from bisect_trt.numerics.compare import Comparison
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.thresholds import TELLING_FACTOR
from bisect_trt.trial import Trial

_WORTH_CUTTING = 12
_SPARSE_GAP = 6
_MOST_SPARSE_MARKS = 40
_MOST_BANNED = 12
_MOST_MENTIONED = 3
_REDRAWS = 3


class Locator:
    """What marks have shown of one symptom so far."""

    def __init__(self, trial: Trial, symptom: Symptom) -> None:
        self.trial = trial
        self.graph = trial.graph
        self.symptom = symptom
        self.marked: dict[str, Comparison] = {}
        self.wrong_values: dict[str, np.ndarray] = {}
        self.hiding_sets: list[list[str]] = []
        self._dismissed: set[str] = set()  # Wrong, but harmless or refuted.
        self._refuted: set[str] = set()
        self._banned: set[str] = set()
        self._seen_together: frozenset[str] = frozenset()  # In the latest build that counted.
        self._looked_at_again: set[str] = set()
        self._misses = 0  # Marked builds that lost the symptom.
        # Wrong values that depend on memory layout change with every mark, so a changed symptom
        # is accepted until a lead that rests on one has been refuted.
        self._strict = False
        self._doubted: set[str] = set()

    def leads(self) -> Iterator[Lead]:
        """Marks more and more tensors, and yields a lead whenever few suspects are left."""
        offered: set[Lead] = set()
        while (target := self._target()) is not None:
            order, unseen = self._suspects(target)
            if not unseen or len(self._banned) >= _MOST_BANNED:
                if self._harmless(target):
                    self._dismissed.add(target)
                    continue
                region = frozenset(self._region(target))
                if not self._refuted.isdisjoint(self.graph.read_by(region)):
                    # It may only have inherited an error that was set aside: a cut will tell.
                    yield Lead(region, target, growth=0)
                    self._refuted.add(target)
                    self._dismissed.add(target)
                    continue
                if self._marked_inputs_together(target, region):
                    continue
                lead = Lead(region, target, growth=4, final=self._begins_at(target, region))
                if lead in offered:
                    if not lead.final:
                        above = self.graph.ancestors([target], self.trial.given, by_value=True)
                        self.trial.suspect(above - self.graph.literals)
                    return
            else:
                lead = Lead(frozenset(order), target)
                small = len(lead.nodes - self.graph.derived) <= _WORTH_CUTTING
                if not (self.hiding_sets and small) or any(not old.final for old in offered):
                    hider = self._find_hiding_mark(self._marks(order, unseen))
                    if hider is not None:
                        producer = self.graph.producer[hider]
                        readers = self.trial.nodes.intersection(self.graph.consumers[hider])
                        yield Lead(readers | {producer})
                    continue
            offered.add(lead)
            yield lead

    def refute(self, tensors: Iterable[str]) -> None:
        """These tensors can be wrong, but that is not what makes the user's outputs wrong."""
        if self._doubted and not self._strict:
            self._strict = True
            stale = self._doubted
        else:
            self._refuted.update(tensors)
            self._dismissed |= self._refuted
            below = self.graph.descendants(self.graph.producer[name] for name in self._refuted)
            stale = set(self.graph.written_by(below)).intersection(self.wrong_values)
        for name in stale:
            self.marked.pop(name, None)
            self.wrong_values.pop(name, None)

    def unfused_leads(self) -> Iterator[Lead]:
        """Whatever the engine's unfused tensors clear stays cleared for the marks."""
        found = look_unfused(self.trial, self.symptom)
        if found is None:
            return
        self.marked.update(found.right)
        suspects = self.graph.ancestors(self.symptom.wrong, self._stops(), by_value=True)
        suspects -= self.graph.ancestors(found.right)
        self.trial.suspect(set(suspects) - self.graph.literals)
        layer = next((nodes for nodes in found.doubtful if nodes & suspects), None)
        if layer is not None:
            unshown = suspects & self.graph.ancestors(self.graph.written_by(layer), self._stops())
            if len(unshown - self.graph.derived) <= 4 * _WORTH_CUTTING:
                yield Lead(frozenset(unshown | (layer & suspects)))

    def _marked_inputs_together(self, target: str, region: Collection[int]) -> bool:
        """Marks the target and all its inputs in one build, if that is needed, and says so.

        A wrong label or a NaN can stay the same while a mark hides one of its causes. The inputs
        may have been seen right only in such a build.
        """
        is_fingerprint = all(wrong.distinctive for wrong in self.symptom.wrong.values())
        inputs = [name for name in self.graph.read_by(region) if name in self.marked]
        together = frozenset([*inputs, target]).difference(self.trial.outputs)
        is_settled = together <= self._seen_together or target in self._looked_at_again
        if is_fingerprint or is_settled or not inputs:
            return False
        self._looked_at_again.add(target)
        self._observe_marks(sorted(together))
        return True

    def _begins_at(self, target: str, region: Collection[int]) -> bool:
        """Whether the error jumps here. One that barely crosses the threshold may be older."""
        if self.trial.expected.strict:  # Marks are judged by the usual threshold.
            return False
        found = self.marked.get(target) or self.symptom.wrong[target].comparison
        before = (self.marked.get(name) for name in self.graph.read_by(region))
        return all(found.excess > TELLING_FACTOR * c.excess for c in before if c and c.right)

    def _stops(self) -> set[str]:
        """The tensors behind which the search need not look."""
        right = {name for name, found in self.marked.items() if found.right}
        return right | self._dismissed | self.trial.given

    def _target(self) -> str | None:
        """The earliest wrong tensor whose error can still reach a wrong output."""
        graph, stops = self.graph, self._stops()
        outputs = [name for name in self.symptom.wrong if name in graph.producer]
        reach = graph.ancestors(outputs, stops, by_value=True)
        carried = {*graph.read_by(reach), *outputs} - stops
        wrong = [name for name in (*self.wrong_values, *outputs) if name in carried]
        return min(wrong, key=graph.producer.__getitem__, default=None)

    def _region(self, target: str) -> list[int]:
        return self.graph.post_order([target], self._stops(), by_value=True)

    def _suspects(self, target: str) -> tuple[list[int], set[str]]:
        """The nodes to search next, and the tensors that could still narrow the suspects."""
        graph = self.graph
        region = self._region(target)
        inside = set(region)
        unseen = {
            name
            for name in graph.read_by(inside - graph.derived)
            if graph.producer.get(name) in inside and graph.can_mark(name)
            if name in self.trial.expected.facts
        }.difference(
            self.marked, self._banned, self._dismissed, self.trial.given, self.trial.outputs
        )
        # A node above a right tensor is rarely at fault, so it waits until the others are done.
        # One below the target clears nothing: the error has only thinned out by then.
        below = graph.descendants(region[-1:])
        right = (
            n for n, found in self.marked.items() if found.right and graph.producer[n] not in below
        )
        cleared = graph.ancestors(right, self.trial.given)
        likely = [index for index in region if index not in cleared or index == region[-1]]
        if not unseen.intersection([*graph.read_by(likely), *graph.written_by(likely)]):
            likely = region
        self.trial.suspect(set(likely) - self.graph.literals)
        return likely, unseen

    def _marks(self, order: list[int], unseen: set[str]) -> list[str]:
        graph, options, facts = self.graph, self.trial.context.options, self.trial.expected.facts
        marks = []
        if options.binary:
            marks = choose.crossing(graph, order, 1, unseen, options.max_marks)
        elif self._misses:
            count = len(unseen.intersection(graph.written_by(order))) // _SPARSE_GAP
            cuts = min(max(count, 1), _MOST_SPARSE_MARKS)
            fit = self.trial.expected.markable_bytes // max(1, *(facts[n].size for n in unseen))
            cuts = min(cuts + (self._misses - 1) % _REDRAWS, options.max_marks, max(fit, 1))
            marks = choose.crossing(graph, order, cuts, unseen, width=1)
        return (
            marks
            or choose.dense(
                graph,
                order,
                unseen,
                options.max_marks,
                self.trial.expected.markable_bytes,
                lambda name: 4 * math.prod(facts[name].shape),
            )
            or sorted(unseen)[:1]
        )

    def _find_hiding_mark(self, marks: list[str]) -> str | None:
        """Looks at these tensors. Returns a mark that hides the fault, if it comes upon one."""
        match = self._observe_marks(marks)
        if match is None:
            return None
        # Few marks hide a fault, so fewer or other ones usually miss it. That is the cheap way out.
        self._misses += 1
        if len(marks) > _SPARSE_GAP // 2 and self._misses <= _REDRAWS:
            return None
        confirmed = True
        while len(marks) > 1:
            half = marks[: len(marks) // 2]
            result = self._observe_marks(half)
            confirmed = result is not None
            if result is not None:
                marks, match = half, result
                continue
            target = self._target()
            unseen = self._suspects(target)[1] if target else set()
            marks = [name for name in marks if name in unseen]
        if not marks or (not confirmed and (match := self._observe_marks(marks)) is None):  # type: ignore[assignment]
            return None
        self._banned.add(marks[0])
        if match is Match.GONE:
            return marks[0]
        if len(self._banned) <= _MOST_MENTIONED:
            self.trial.listener.warn(notes.disturbing_mark(marks[0], breaks=match is Match.BROKEN))
        return None

    def _observe_marks(self, marks: Sequence[str]) -> Match | None:
        """Builds with these marks. If the symptom stays, records their values and gives None.

        Otherwise it gives what the marks did to the symptom.
        """
        observation = self.trial.observe(marks)
        match = observation.match(self.symptom)
        still_wrong = any(name in observation.symptom.wrong for name in self.symptom.wrong)
        if still_wrong and self.trial.repeats.runs_differ:  # No two wrong runs need be alike.
            match = Match.SAME
        if match is Match.GONE:
            self.hiding_sets.append(list(marks))
        if match is not Match.SAME and (self._strict or not still_wrong):
            return match
        values = {name: observation.tensors[name] for name in marks if name in observation.tensors}
        judged = self.trial.expected.judge(values, thorough=False)
        cured = [name for name in judged if judged[name].right and name in self.wrong_values]
        if cured and not self.trial.repeats.runs_differ:  # Another cause keeps the symptom up.
            self.hiding_sets.append(list(marks))
            return Match.GONE
        self.marked.update(judged)
        self._seen_together = frozenset(judged)
        self._banned.update(set(marks) - set(judged))
        self.wrong_values.update((name, values[name]) for name in judged if judged[name].wrong)
        if match is Match.CHANGED:
            self._doubted.update(judged)
        return None

    def _harmless(self, target: str) -> bool:
        """Whether the reference, given this wrong value, still gets the outputs right."""
        if target not in self.wrong_values:
            return False
        producer = self.graph.producer[target]
        values = {
            n: self.wrong_values[n] for n in self.graph.writes[producer] if n in self.wrong_values
        }
        replay = self.trial.replay(values)
        return all(
            name in replay.comparisons and replay.comparisons[name].right
            for name in self.symptom.wrong
        )
