"""Takes out of a fix that works whatever it can do without."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.fix import places
from bisect_trt.fix.barriers import BARRIERS
from bisect_trt.fix.draft import Draft, Drafter
from bisect_trt.fix.remedy import Plan, Remedy
from bisect_trt.fix.verifier import Verifier
from bisect_trt.fix.verifier.grade import GradedDraft

_MOST_BUILDS = 24
_TIMINGS = 3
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
        self._timed: dict[Plan, list[float]] = {}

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

    def lighten_barriers(self, without: Draft) -> None:
        """For as long as they cost too much beside the draft `without` them.

        A barrier that costs little stays, even where no fault was seen: another load or another
        shape could bring one out there.
        """
        for position, remedy in enumerate(self.best.draft.plan):
            # A barrier that cured its cut was the fastest there.
            if remedy.kind != "barrier" or remedy.grounds == "cut":
                continue
            if remedy.grounds == "race":  # Another barrier may only make it rarer.
                self._keep_fewer_groups(position, without)
            else:
                self._try_faster_barriers(position, without)

    def _keep_fewer_groups(self, position: int, without: Draft) -> None:
        """Like places stay or go together, since a race can be rare in any one of them."""
        draft = self.best.draft
        before = self._drafter.problem(draft.plan[:position]) or draft.problem
        groups = places.like_groups(before.graph, draft.plan[position].names)

        def is_adopted(kept: list[list[str]]) -> bool:
            if not self._costs_too_much(without):
                return False
            return self._adopt(self._changed(position, names=tuple(itertools.chain(*kept))))

        minimal_subset(groups, is_adopted)

    def _try_faster_barriers(self, position: int, without: Draft) -> None:
        """On a shared GPU timings scatter, so a gain counts only if all of them show it."""
        table = list(BARRIERS)
        for key in table[table.index(self.best.draft.plan[position].how) + 1 :]:
            if not self._costs_too_much(without):
                return
            plan, latency = self._changed(position, how=key), min(self._timings(self.best.draft))
            draft = self._drafter.draft(plan)
            if draft and _NOTICEABLY * max(self._timings(draft), default=latency) < latency:
                self._adopt(plan)

    def _costs_too_much(self, without: Draft) -> bool:
        own, baseline = self._timings(self.best.draft), self._timings(without)
        return bool(own and baseline) and min(own) > _AFFORDABLE * min(baseline)

    def _timings(self, draft: Draft) -> list[float]:
        """Empty if the engine cannot time it."""
        if draft.plan not in self._timed:
            latencies = (self._verifier.latency(draft) for _ in range(_TIMINGS))
            self._timed[draft.plan] = [latency for latency in latencies if latency]
        return self._timed[draft.plan]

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
