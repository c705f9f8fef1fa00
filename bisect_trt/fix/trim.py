"""Takes out of a fix that works whatever it can do without."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.fix import places
from bisect_trt.fix.barriers import BARRIERS, BARRIERS_TO_A_RACE
from bisect_trt.fix.draft import Drafter
from bisect_trt.fix.remedy import Plan, Remedy
from bisect_trt.fix.verifier import Verifier
from bisect_trt.fix.verifier.grade import GradedDraft

_MOST_BUILDS = 24
_AFFORDABLE = 1.05  # Times the original's latency. Few users would wait for a faster fix.
_NOTICEABLY = 1.03  # Latencies closer than this are equal.


class Trimmer:
    """Invariant: `best` has been verified, so the work can end at any moment."""

    def __init__(
        self,
        best: GradedDraft,
        drafter: Drafter,
        verifier: Verifier,
        passing: Callable[[Plan], GradedDraft | None],
    ) -> None:
        """`passing` verifies a plan."""
        self.best = best
        self._drafter, self._verifier, self._passing = drafter, verifier, passing
        self._builds = itertools.count()

    def drop_needless_remedies(self) -> None:
        for remedy in self.best.draft.plan:
            rest = tuple(other for other in self.best.draft.plan if other != remedy)
            if rest and not remedy.needed:
                self._adopt(rest)

    def keep_fewest_in_float32(self) -> None:
        plan = self.best.draft.plan
        wide = [remedy for remedy in plan if remedy.kind == "float32"]
        needed = frozenset().union(*(remedy.needed for remedy in wide))
        names = list(dict.fromkeys(name for remedy in wide for name in remedy.names))
        optional = [name for name in names if name not in needed]

        def with_only(kept: Sequence[str]) -> Plan:
            chosen = needed.union(kept)
            fewer = Remedy("float32", tuple(n for n in names if n in chosen), needed=needed)
            return (*(remedy for remedy in plan if remedy not in wide), fewer)

        if len(optional) > 1:
            fewest = minimal_subset(optional, lambda kept: self._seems_right(with_only(kept)))
            self._adopt(with_only(fewest))

    def lighten_barriers(self, baseline: Callable[[], float]) -> None:
        """For as long as they cost too much. `baseline` gives the latency without them, or zero.

        A barrier that costs little stays, even where no fault was seen: another load or another
        shape could bring one out there.
        """
        for position, remedy in enumerate(self.best.draft.plan):
            # A barrier that cured its cut was the fastest there.
            if remedy.kind == "barrier" and remedy.grounds != "cut" and baseline():
                self._lighten(position, _AFFORDABLE * baseline())

    def _lighten(self, position: int, affordable: float) -> None:
        latency = self._verifier.latency(self.best.draft) or 0.0
        for plan in self._with_fewer_groups(position):
            if latency <= affordable:
                return
            if self._adopt(plan):
                latency = self._verifier.latency(self.best.draft) or 0.0
        for plan in self._with_other_barriers(position):
            if latency <= affordable:
                return
            draft = self._drafter.draft(plan)
            other = self._verifier.latency(draft) if draft else None
            if other and _NOTICEABLY * other < latency and self._adopt(plan):
                latency = other

    def _with_fewer_groups(self, position: int) -> Iterator[Plan]:
        """Like places stay or go together, since a race can be rare in any one of them."""
        plan = self.best.draft.plan
        before = self._drafter.problem(plan[:position])
        if before is None or plan[position].grounds != "race":
            return
        for group in reversed(places.like_groups(before.graph, plan[position].names)):
            names = self.best.draft.plan[position].names
            if rest := tuple(name for name in names if name not in group):
                yield self._changed(position, names=rest)

    def _with_other_barriers(self, position: int) -> Iterator[Plan]:
        """The plan with each later barrier of the table, but for a race's last resort."""
        remedy = self.best.draft.plan[position]
        table = list(BARRIERS_TO_A_RACE if remedy.grounds == "race" else BARRIERS)
        end = -1 if remedy.grounds == "race" else None
        for key in table[table.index(remedy.how) + 1 : end]:
            yield self._changed(position, how=key)

    def _changed(self, position: int, **changes: object) -> Plan:
        plan = list(self.best.draft.plan)
        plan[position] = dataclasses.replace(plan[position], **changes)  # type: ignore[arg-type]
        return tuple(plan)

    def _seems_right(self, plan: Plan) -> bool:
        if next(self._builds) >= _MOST_BUILDS or (draft := self._drafter.draft(plan)) is None:
            return False
        return self._verifier.by_outputs(draft).passed

    def _adopt(self, plan: Plan) -> bool:
        if plan == self.best.draft.plan or (result := self._passing(plan)) is None:
            return False
        self.best = result
        return True
