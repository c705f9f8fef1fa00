"""Follows a fault that differs from run to run, such as a race, by comparing the runs themselves.

That needs no reference and no envelope, so it sees a fault too faint for either. Invariant: the
target differs between runs of one engine, and the suspects are the nodes from which it can be
reached without passing a tensor that stayed the same in those runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.diagnose.locate import marks as choose
from bisect_trt.experiment import Status
from bisect_trt.numerics.compare import Comparison
from bisect_trt.trial.repeats import identical
from bisect_trt.trial.trial import Scene

_LARGE_NODES = 300
_RUNS = 8
_NODES_BETWEEN_MARKS = (41, 97)
_NODES_IN_A_BLOCK = 30
_MOST_ROUNDS = 6
_ENOUGH_HIDERS = 2
_MARKS_A_ROUND = 3


@dataclass(frozen=True, eq=False)
class Wobble:
    """How the runs of one engine differ."""

    moved: dict[str, Comparison]
    steady: set[str]


def is_large(scene: Scene) -> bool:
    """In a smaller model, marking everything and judging each run costs less."""
    return len(scene.nodes - scene.graph.derived) > _LARGE_NODES


def wobble(scene: Scene, marks: Iterable[str] = ()) -> Wobble | None:
    """Runs until the outputs move by more than rounding. None if the engine does not run."""
    marks = tuple(marks)
    first = scene.attempt(marks)
    moved: dict[str, Comparison] = {}
    steady = set(first.tensors)
    for trial in range(1, max(_RUNS, scene.lab.runs_to_pass)):
        again = first if first.failed else scene.attempt(marks, run_trial=trial)
        if again.status is not Status.RAN:
            return None
        for name, found in _differences(scene, first.tensors, again.tensors).items():
            steady.discard(name)
            if found.wrong:
                moved.setdefault(name, found)
        if not moved.keys().isdisjoint(scene.outputs):
            break
    if marks:
        scene.lab.saw("the runs differ" if moved else "every run is the same")
    return Wobble(moved, steady)


def races(scene: Scene) -> bool:
    seen = wobble(scene)
    return seen is not None and bool(seen.moved)


class Trail:
    def __init__(self, scene: Scene, victim: str) -> None:
        self.scene = scene
        self.target = victim
        self.steady: set[str] = set()
        self.moved: dict[str, Comparison] = {}
        self.hiders: list[str] = []
        self._tried: set[str] = set()

    @property
    def suspects(self) -> list[int]:
        graph = self.scene.graph
        order = graph.post_order([self.target], self.steady | self.scene.given, by_value=True)
        return [index for index in order if index not in graph.derived]

    def find_block(self) -> bool:
        """Marks where the graph is narrowest, which seldom disturbs it. False if that fails."""
        scene, order = self.scene, self.suspects
        for gap in _NODES_BETWEEN_MARKS:
            marks = choose.narrowest(scene.graph, order, len(order) // gap + 1, self._unseen())
            size = 4 * sum(math.prod(scene.truth.facts[name].shape) for name in marks)
            tactics = scene.lab.tactics
            fits = size <= tactics.max_marked_bytes and len(marks) <= tactics.max_marks
            if marks and fits and self._look(self.target, marks):
                return True
        return False

    def foresee_narrowing(self) -> None:
        for name in self._next_marks() if self._unseen() else ():
            self.scene.foresee([self.target, name])

    def narrow(self) -> None:
        """One new mark a build, since any may hide the fault. Each that does is a workaround."""
        for _ in range(_MOST_ROUNDS):
            if not self._unseen() or len(self.hiders) >= _ENOUGH_HIDERS:
                return
            marks, keep = self._next_marks(), self.target
            for name in marks[1:]:
                self.scene.foresee([keep, name])
            for name in marks:
                if name in self._unseen():
                    self._tried.add(name)
                    if self._look(keep, [name]) is False:
                        self.hiders.append(name)
                        self.scene.foresee([name])  # It has yet to be tried without the witness.

    def _unseen(self) -> set[str]:
        scene, graph = self.scene, self.scene.graph
        inner = filter(graph.can_mark, graph.written_by(self.suspects))
        known = {self.target, *scene.outputs, *self.steady, *self._tried}
        return {name for name in inner if name in scene.truth.facts} - known

    def _next_marks(self) -> list[str]:
        graph, order, unseen = self.scene.graph, self.suspects, self._unseen()
        if len(order) > _NODES_IN_A_BLOCK:
            first = choose.narrowest(graph, order[:-1], _MARKS_A_ROUND, unseen)
        else:  # A steady input of the target's node clears a whole branch.
            first = [name for name in graph.reads[order[-1]] if name in unseen]
        spaced = choose.crossing(graph, order, _MARKS_A_ROUND, unseen, width=1)
        return list(dict.fromkeys([*first, *reversed(spaced)]))[:_MARKS_A_ROUND]

    def _look(self, witness: str, marks: Sequence[str]) -> bool | None:
        """Whether the fault still shows in `witness`. What marks show counts only if it does."""
        seen = wobble(self.scene, [witness, *marks])
        if seen is None:
            return None
        if seen.moved.keys().isdisjoint(self.scene.outputs) or witness not in seen.moved:
            return False
        self.steady |= seen.steady - self.moved.keys()
        self.moved.update(seen.moved)
        # A faint start can stay under the threshold, so any difference at all moves the target.
        graph = self.scene.graph
        unsteady = set(graph.written_by(self.suspects)).intersection(marks) - seen.steady
        self.target = min({self.target, *unsteady}, key=graph.producer.__getitem__)
        return True


def _differences(
    scene: Scene, first: Mapping[str, np.ndarray], again: Mapping[str, np.ndarray]
) -> dict[str, Comparison]:
    return {
        name: scene.truth.between(name, value, again[name])
        for name, value in first.items()
        if not identical(value, again[name])
    }
