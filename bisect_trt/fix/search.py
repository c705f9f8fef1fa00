"""Finds the cheapest remedies that pass the verifier.

Tiers are tried in order, and within a tier the fastest engine wins. A remedy can uncover another
fault, as when a model first builds and is then wrong: that draft is diagnosed in turn. At the end,
whatever the fix can do without is taken out again.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from bisect_trt.diagnose import diagnose
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.diagnose.reproduce.whole_model import size_of
from bisect_trt.experiment import Status
from bisect_trt.findings import Attempt, Finding
from bisect_trt.fix.draft import Draft, Drafter
from bisect_trt.fix.refusals import REFUSED, RefusalSearch
from bisect_trt.fix.remedy import Plan, Remedy, show_plan
from bisect_trt.fix.suggest import remedies_for
from bisect_trt.fix.verifier import Grade, Result, Verifier
from bisect_trt.session.start import Session

_STAGES = (Status.PARSE_ERROR, Status.BUILD_ERROR, Status.START_ERROR, Status.RUN_ERROR)
_MOST_DIAGNOSES = 4
_MOST_REFUSALS_DIAGNOSED = 8  # These run no engine, and so cost less.
_MOST_TRIMMING_BUILDS = 24
_NOTICEABLY = 1.1  # Latencies closer than this are equal, and the earlier remedy wins.


class Search:
    def __init__(
        self,
        drafter: Drafter,
        verifier: Verifier,
        session: Session,
        record: Record,
        forced: set[str],
    ) -> None:
        """`forced` names the nodes that every draft keeps in FP32."""
        self._attempts: list[Attempt] = []
        self._drafter = drafter
        self._verifier = verifier
        self._session = session
        self._record = record
        self._forced = forced
        self._tried: set[Plan] = set()
        self._failed: set[Plan] = set()
        self._diagnoses = 0
        self._refusals_diagnosed = 0
        self._refusals = RefusalSearch(drafter, verifier, self._refusals_in, self._attempted)

    @property
    def attempts(self) -> list[Attempt]:
        """Those that the engine was given, and then those that never reached it."""
        rejected = self._drafter.rejected.items()
        return [*self._attempts, *(Attempt(show_plan(plan), why) for plan, why in rejected)]

    @property
    def beyond(self) -> tuple[str, ...]:
        """The refused nodes for which every remedy was tried."""
        return self._refusals.beyond

    def run(self, original: Result, findings: Sequence[Finding]) -> Result | None:
        result = self._from(original, findings, self._latency(original))
        if result is None:
            return None
        self._record.step("trim")
        return self._with_fewest_float32(self._without_needless(result, len(findings)))

    def start_over(self, because: Attempt) -> None:
        """The drafts have changed, so a plan that failed may now pass."""
        self._attempts.append(because)
        self._tried.clear()
        self._failed.clear()

    def converted_only(self) -> Result | None:
        draft = self._drafter.draft(())
        return self._verified(draft, 0.0, []) if draft else None

    def _from(self, base: Result, findings: Sequence[Finding], baseline: float) -> Result | None:
        self._drafter.learn(findings)
        self._verifier.expect([finding.rate for finding in findings if finding.rate])
        # A failure that a mark hides lies in fusion, where a barrier changes less.
        if base.grade.status in REFUSED and not all(f.hidden_by for f in findings):
            if all(finding.nodes and not finding.cured_by for finding in findings):
                if result := self._past_refusals(base, findings, baseline):
                    return result
        failures: list[Result] = []
        for drafts in self._tiers(base.draft, findings):
            self._record.step("try remedies")
            tier: list[Result] = []
            if winner := self._best_of(drafts, baseline, tier):
                return winner
            onward = [result for result in tier if _has_advanced(base.grade, result.grade)]
            if onward and (result := self._deeper(onward, findings, baseline, True)):
                return result
            for refused in (r for r in tier if r not in onward and _may_be_mended(r, base)):
                if result := self._past_refusals(refused, (), baseline):
                    return result
            failures += [result for result in tier if result not in onward]
        changed = [r for r in failures if _error(r) < _error(base) / 2]
        # One remedy cannot cure two faults, and the second may not have been found or may be worse.
        return self._deeper(
            changed or [r for r in failures if r.grade.outputs][:1], findings, baseline, False
        )

    def _past_refusals(
        self, base: Result, findings: Sequence[Finding], baseline: float
    ) -> Result | None:
        self._record.step("try remedies")
        for built in self._refusals.drafts(base, findings):
            failed = [] if built.grade.passed else [self._attempted(built.draft, built.grade)]
            if not failed and (result := self._verified(built.draft, 0.0, failed)):
                return result
            if self._verifier.likeness(built.draft).objection:
                continue
            if result := self._deeper(failed, findings, baseline, advanced=bool(findings)):
                return result
        return None

    def _refusals_in(self, result: Result) -> Sequence[Finding]:
        self._refusals_diagnosed += 1
        if self._refusals_diagnosed > _MOST_REFUSALS_DIAGNOSED:
            return ()
        findings = self._diagnosed(result).findings().findings
        self._drafter.learn(findings)
        return findings

    def _diagnosed(self, result: Result) -> Record:
        """On the input that it failed on. A smaller one goes first, to lend its envelope."""
        assert result.grade.failed_on is not None
        failed, origin = result.grade.failed_on.setup.sample, result.grade.failed_on.setup.origin
        grown = origin and size_of(origin.feeds) < size_of(failed.feeds)
        samples = [origin, failed] if origin and grown else [failed]
        problem = dataclasses.replace(
            result.draft.problem, samples=samples, good=None, engine_file="", actual={}
        )
        aside = Record(self._record.budget, parent=self._record)
        diagnose(problem, self._session.context(problem.graph, aside), aside)
        self._session.engines.budget.check_time()
        return aside

    def _tiers(self, base: Draft, findings: Sequence[Finding]) -> Iterator[list[Draft]]:
        """Each draft has one remedy for every finding: its next, or else its last."""
        engine, trial = self._session.engine, self._verifier.inputs[0].trial
        of_range = [f for f in findings if f.cause in ("overflow", "clamped constant")]
        faults: list[Finding | None] = [f for f in findings if f not in of_range[1:]] or [None]
        problem = self._drafter.problem(base.plan) or base.problem
        each = [remedies_for(f, problem, trial, self._forced, engine) for f in faults]
        latest: dict[int, Remedy] = {}
        for tier in itertools.zip_longest(*each, fillvalue=()):
            usable = [[r for r in options if self._applies(base, r)] for options in tier]
            plans = []
            for row in itertools.zip_longest(*usable):
                latest.update((i, remedy) for i, remedy in enumerate(row) if remedy)
                plans.append((*base.plan, *dict.fromkeys(latest[i] for i in sorted(latest))))
            latest.update((i, options[0]) for i, options in enumerate(usable) if options)
            fresh = [
                plan for plan in dict.fromkeys(plans) if plan not in self._tried | self._failed
            ]
            self._tried.update(fresh)
            yield [draft for plan in fresh if (draft := self._drafter.draft(plan))]

    def _applies(self, base: Draft, remedy: Remedy) -> bool:
        return remedy not in base.plan and bool(self._drafter.problem((*base.plan, remedy)))

    def _best_of(self, drafts: list[Draft], baseline: float, failed: list[Result]) -> Result | None:
        promising: list[tuple[float, Draft]] = []
        for position, draft in enumerate(drafts):
            self._verifier.prefetch(drafts[position + 1 :])
            grade = self._verifier.first(draft)
            if not grade.passed:
                failed.append(self._attempted(draft, grade))
                continue
            latency = self._latency(Result(draft, grade))
            if latency > _NOTICEABLY * baseline:
                promising.append((latency, draft))
            elif (result := self._verified(draft, latency, failed)) is not None:
                return result  # As fast as the original, so nothing can be much better.
        while promising:
            fastest = min(latency for latency, _ in promising)
            choice = next(pair for pair in promising if pair[0] <= _NOTICEABLY * fastest)
            promising.remove(choice)
            if (result := self._verified(choice[1], choice[0], failed)) is not None:
                for latency, draft in promising:
                    self._attempts.append(Attempt(show_plan(draft.plan), "no faster", latency))
                return result
        return None

    def _latency(self, result: Result) -> float:
        """Zero if it does not run."""
        return (self._verifier.latency(result.draft) if result.grade.outputs else None) or 0.0

    def _verified(self, draft: Draft, latency: float, failed: list[Result]) -> Result | None:
        self._record.step("verify")
        result = self._attempted(draft, self._verifier.full(draft), latency or None)
        if not result.grade.passed:
            failed.append(result)
        return result if result.grade.passed else None

    def _attempted(self, draft: Draft, grade: Grade, latency: float | None = None) -> Result:
        if not grade.passed:
            self._failed.add(draft.plan)
        passed = "works" if grade.status is Status.RAN else "builds"
        self._attempts.append(Attempt(show_plan(draft.plan), grade.objection or passed, latency))
        return Result(draft, grade)

    def _deeper(
        self, failures: Sequence[Result], before: Sequence[Finding], baseline: float, advanced: bool
    ) -> Result | None:
        """Diagnoses the least wrong of these drafts.

        What that finds is reported only if the draft has `advanced`: else we may have caused it.
        """
        if not failures or self._diagnoses >= _MOST_DIAGNOSES:
            return None
        self._diagnoses += 1
        base = min(failures, key=_error)
        baseline = baseline or self._latency(base)  # Of the first model that runs.
        aside = self._diagnosed(base)
        found = aside.findings()
        known = [_fault(finding) for finding in before]
        if found.findings and all(_fault(finding) in known for finding in found.findings):
            return None
        for fault in aside.faults if advanced else ():
            if _fault(aside.finding(fault)) not in known:
                after = show_plan(base.draft.plan)
                self._record.keep(dataclasses.replace(fault, uncovered_by=after))
        return self._from(base, found.findings, baseline)

    def _without_needless(self, result: Result, faults: int) -> Result:
        """A remedy can be left over from a first guess only if another followed it."""
        followed = self._diagnoses or len(result.draft.plan) > max(faults, 1)
        for remedy in result.draft.plan if followed else ():
            if not remedy.needed:
                rest = tuple(other for other in result.draft.plan if other != remedy)
                result = (self._passing(rest, result) if rest else None) or result
        return result

    def _with_fewest_float32(self, result: Result) -> Result:
        plan = result.draft.plan
        wide = [remedy for remedy in plan if remedy.kind == "float32"]
        needed = frozenset().union(*(remedy.needed for remedy in wide))
        names = list(dict.fromkeys(name for remedy in wide for name in remedy.names))
        optional = [name for name in names if name not in needed]
        builds = itertools.count()

        def with_only(kept: Sequence[str]) -> Plan:
            chosen = needed.union(kept)
            fewer = Remedy("float32", tuple(n for n in names if n in chosen), needed=needed)
            return (*(remedy for remedy in plan if remedy not in wide), fewer)

        def holds(kept: list[str]) -> bool:
            affordable = next(builds) < _MOST_TRIMMING_BUILDS
            draft = self._drafter.draft(with_only(kept)) if affordable else None
            return draft is not None and self._verifier.by_outputs(draft).passed

        if len(optional) < 2:
            return result
        return self._passing(with_only(minimal_subset(optional, holds)), result) or result

    def _passing(self, plan: Plan, before: Result) -> Result | None:
        if plan == before.draft.plan or plan in self._failed:
            return None
        draft = self._drafter.draft(plan)
        if draft is None or not (grade := self._verifier.full(draft)).passed:
            return None
        return self._attempted(draft, grade)


def _may_be_mended(result: Result, base: Result) -> bool:
    """Whether the engine refuses nodes that replace others, or that it never got to before."""
    added = result.draft.plan[len(base.draft.plan) :]
    replaced = any(remedy.kind in ("rewrite", "general", "save") for remedy in added)
    return replaced and result.grade.status in REFUSED


def _has_advanced(before: Grade, after: Grade) -> bool:
    """Whether what was wrong is gone, and something else stands in the way."""
    if before.status not in (Status.RAN, Status.BUILT):
        later = _STAGES[_STAGES.index(before.status) + 1 :] if before.status in _STAGES else ()
        return after.status is Status.RAN or after.status in later
    if after.status is not Status.RAN:
        return False
    return after.failed_on is not before.failed_on or _wrong(after) < _wrong(before)


def _wrong(grade: Grade) -> set[str]:
    return {name for name, found in grade.outputs.items() if not found.right}


def _error(result: Result) -> float:
    return max((found.error for found in result.grade.outputs.values()), default=math.inf)


def _fault(finding: Finding) -> tuple[bool, set[str]]:
    """A node that was refused and is now wrong has another fault."""
    return finding.kind == "unsupported", {node.name for node in finding.nodes}
