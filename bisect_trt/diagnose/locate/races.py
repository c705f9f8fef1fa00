"""Follows a fault that differs from run to run, such as a race, by comparing the runs themselves.

That needs no reference and no envelope, so it sees a fault too faint for either. Invariant: the
target differs between runs of one engine, and the suspects are the nodes from which it can be
reached without passing a tensor that stayed the same in those runs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from bisect_trt.core.experiment import Experiment, Status
from bisect_trt.diagnose.locate import marks as choose
from bisect_trt.numerics.compare import Comparison
from bisect_trt.thresholds import RACE_BYTES, REORDERED_SUMS
from bisect_trt.trial import Trial, flaky
from bisect_trt.trial.repeats import SHORT_BURST

_LARGE_NODES = 300
_NODES_BETWEEN_MARKS = (41, 97)
_NODES_BETWEEN_MARKS_IF_SMALL = (13, 29)
_NODES_IN_A_BLOCK = 30
_MOST_ROUNDS = 6
_ENOUGH_HIDERS = 2
_MARKS_A_ROUND = 3


@dataclass(frozen=True, eq=False)
class RunDifferences:
    """How the runs of one engine differ."""

    moved: dict[str, Comparison]
    steady: set[str]


def is_large(trial: Trial) -> bool:
    """Whether the model is so large that each build counts."""
    return len(trial.nodes - trial.graph.derived) > _LARGE_NODES


def has_blocks(trial: Trial) -> bool:
    """Whether to search block by block. In a smaller model, marking everything costs less."""
    return len(trial.nodes - trial.graph.derived) > 2 * _NODES_IN_A_BLOCK


def compare_runs(trial: Trial, marks: Iterable[str] = ()) -> RunDifferences | None:
    """Runs until the outputs move by more than rounding. None if the engine does not run."""
    marks = tuple(marks)
    moved: dict[str, Comparison] = {}
    steady = {*trial.outputs, *marks}
    repeats = replace(trial.repeats, runs=max(trial.repeats.runs, SHORT_BURST))
    bursts = repeats.bursts(trial.engine.repeat_seconds)
    if not trial.repeats.runs_differ:  # With no race known, the short burst is enough.
        bursts = bursts[:1]
    for burst in bursts:
        outcome = trial.attempt(marks, **burst)
        if outcome.status is not Status.RAN:
            return None
        steady &= outcome.tensors.keys()
        for again in outcome.others:
            for name, found in flaky.differences(trial, outcome.tensors, again).items():
                if found.wrong or found.error > REORDERED_SUMS:
                    steady.discard(name)
                if found.wrong:
                    moved.setdefault(name, found)
        if not moved.keys().isdisjoint(trial.outputs):
            break
    if marks:
        trial.listener.saw("the runs differ" if moved else "every run is the same")
    return RunDifferences(moved, steady)


def races(trial: Trial) -> bool:
    seen = compare_runs(trial)
    return seen is not None and bool(seen.moved)


def likely_block(trial: Trial) -> Iterator[Experiment | None]:
    """The first build of a search, which serves any shapes in the profile."""
    search = RaceSearch(trial, trial.outputs[0])
    yield from (trial.asked(marks) for marks in itertools.islice(search.block_marks(), 1))


class RaceSearch:
    """Which tensors of one trial are the same in every run, and which are not."""

    def __init__(self, trial: Trial, victim: str) -> None:
        self.trial = trial
        self.target = victim
        self.steady: set[str] = set()
        self.moved: dict[str, Comparison] = {}
        self.hiders: list[str] = []
        self._tried: set[str] = set()

    @property
    def suspects(self) -> list[int]:
        graph = self.trial.graph
        order = graph.post_order([self.target], self.steady | self.trial.given, by_value=True)
        return [index for index in order if index not in graph.derived]

    def block_marks(self) -> Iterator[list[str]]:
        """Sets of marks, ever sparser, where the graph is narrowest and they seldom hide a race."""
        trial, order = self.trial, self.suspects
        gaps = _NODES_BETWEEN_MARKS if is_large(trial) else _NODES_BETWEEN_MARKS_IF_SMALL
        for gap in gaps:
            marks = choose.narrowest(trial.graph, order, len(order) // gap + 1, self._unseen())
            size = 4 * sum(math.prod(trial.expected.facts[name].shape) for name in marks)
            if 0 < len(marks) <= trial.context.options.max_marks and size <= RACE_BYTES:
                yield marks

    def find_block(self) -> bool:
        """False if no set of marks leaves the race to be seen."""
        for marks in self.block_marks():
            self.trial.expected.must_mark(marks)
            if self._look(self.target, marks):
                return True
        return False

    def prefetch_narrowing(self) -> None:
        marks = self._next_marks() if self._unseen() else ()
        self.trial.prefetch(self.trial.asked([self.target, name]) for name in marks)

    def narrow(self) -> None:
        """One new mark a build, since any may hide the fault. Each that does is a workaround."""
        for _ in range(_MOST_ROUNDS):
            if not self._unseen() or len(self.hiders) >= _ENOUGH_HIDERS:
                return
            marks, keep = self._next_marks(), self.target
            self.trial.prefetch(self.trial.asked([keep, name]) for name in marks[1:])
            for name in marks:
                if name in self._unseen():
                    self._tried.add(name)
                    if self._look(keep, [name]) is False:
                        self.hiders.append(name)
                        # It has yet to be tried without the witness.
                        self.trial.prefetch([self.trial.asked([name])])

    def _unseen(self) -> set[str]:
        trial, graph = self.trial, self.trial.graph
        inner = filter(graph.can_mark, graph.written_by(self.suspects))
        known = {self.target, *trial.outputs, *self.steady, *self._tried}
        return {name for name in inner if name in trial.expected.facts} - known

    def _next_marks(self) -> list[str]:
        graph, order, unseen = self.trial.graph, self.suspects, self._unseen()
        if len(order) > _NODES_IN_A_BLOCK:
            first = choose.narrowest(graph, order[:-1], _MARKS_A_ROUND, unseen)
        else:  # A steady input of the target's node clears a whole branch.
            first = [name for name in graph.reads[order[-1]] if name in unseen]
        spaced = choose.crossing(graph, order, _MARKS_A_ROUND, unseen, width=1)
        return list(dict.fromkeys([*first, *reversed(spaced)]))[:_MARKS_A_ROUND]

    def _look(self, witness: str, marks: Sequence[str]) -> bool | None:
        """Whether the fault still shows in `witness`. What marks show counts only if it does."""
        seen = compare_runs(self.trial, [witness, *marks])
        if seen is None:
            return None
        if seen.moved.keys().isdisjoint(self.trial.outputs) or witness not in seen.moved:
            return False
        self.steady |= seen.steady - self.moved.keys()
        self.moved.update(seen.moved)
        # A faint start can stay under the threshold, so far smaller differences move the target.
        graph = self.trial.graph
        unsteady = set(graph.written_by(self.suspects)).intersection(marks) - seen.steady
        self.target = min({self.target, *unsteady}, key=graph.producer.__getitem__)
        return True
