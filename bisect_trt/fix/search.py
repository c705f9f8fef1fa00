"""Finds remedies that pass the verifier: a cure first, and a cheaper one if there is time.

One loop works through a queue of drafts. A remedy that helps is tried in more places before it is
dropped. One that uncovers another fault, as when a model first builds and is then wrong, has its
draft diagnosed, and the remedies for that fault go to the front of the queue.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bisect_trt.core.experiment import Status
from bisect_trt.core.findings import Attempt, Finding
from bisect_trt.diagnose import diagnose
from bisect_trt.diagnose.classify.race import race_in
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel, size_of
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix import places
from bisect_trt.fix.draft import Draft, Drafter
from bisect_trt.fix.first_place import FirstPlace
from bisect_trt.fix.refusals import REFUSED, RefusalSearch
from bisect_trt.fix.remedy import Plan, Remedy, show_plan
from bisect_trt.fix.suggest import is_race, remedies_for
from bisect_trt.fix.trim import Trimmer
from bisect_trt.fix.verifier import Verifier
from bisect_trt.fix.verifier.grade import Grade, GradedDraft
from bisect_trt.session.start import Session

_STAGES = (Status.PARSE_ERROR, Status.BUILD_ERROR, Status.START_ERROR, Status.RUN_ERROR)
_MOST_DIAGNOSES = 6
_MOST_REFUSALS_DIAGNOSED = 8  # These run no engine, and so cost less.
_HELPS = 0.9  # The share of the error that is left. Rounding moves a fault's error by far less.


@dataclass(eq=False)
class _FailingDraft:
    """A draft that fails, with its faults and the remedies for them that are still to be tried."""

    result: GradedDraft
    findings: Sequence[Finding]
    tiers: Iterator[list[Draft]]
    failures: list[GradedDraft] = field(default_factory=list)  # Of its remedies. Not yet diagnosed.


class Search:
    """The search for one model's fix. It remembers what has failed from one call to the next."""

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
        self._failed: set[Plan] = set()
        self._diagnosed: list[GradedDraft] = []
        self._refusals_diagnosed = 0
        self._best: GradedDraft | None = None
        # Set by a caller who puts the written file to every check, and calls `reject` if it fails.
        self.file_is_checked = False
        self._refusals = RefusalSearch(drafter, verifier, self._refusals_in, self._attempted)

    @property
    def attempts(self) -> list[Attempt]:
        """Those that the engine was given, and then those that never reached it."""
        rejected = self._drafter.rejected.items()
        return [*self._attempts, *(Attempt(show_plan(plan), why) for plan, why in rejected)]

    @property
    def stuck_at(self) -> tuple[str, ...]:
        """The refused nodes for which every remedy was tried."""
        return self._refusals.stuck_at

    def run(self, original: GradedDraft, findings: Sequence[Finding]) -> GradedDraft | None:
        """Once any draft has passed, a budget that runs out only ends the search for a better."""
        self._best = None
        try:
            self._find_any_cure(original, findings)
        except InconclusiveError:
            if self._best is None:
                raise
            return self._best
        if self._best is None:
            # With no remedy left to try, it may be the diagnosis that the budget cut short.
            self._session.engines.budget.check_time()
            self._session.engines.budget.check_builds()
            return None
        return self._trimmed(self._best, original, len(findings))

    def start_over(self, because: Attempt) -> None:
        """The drafts have changed, so a plan that failed may now pass."""
        self._attempts.append(because)
        self._failed.clear()

    def reject(self, draft: Draft, grade: Grade) -> None:
        """Takes back a draft whose file has failed, as when a race had only become rare."""
        self.file_is_checked = False
        plan = show_plan(draft.plan)
        self._attempts = [attempt for attempt in self._attempts if attempt.remedy != plan]
        self._attempted(draft, grade)

    def converted_only(self) -> GradedDraft | None:
        self._record.step("verify")
        if (draft := self._drafter.draft(())) is None:
            return None
        result = self._attempted(draft, self._verifier.full(draft))
        return result if result.grade.passed else None

    def _find_any_cure(self, original: GradedDraft, findings: Sequence[Finding]) -> None:
        queue = deque([self._with_remedies(original, findings)])
        while queue:
            faulty = queue[0]
            if (tier := next(faulty.tiers, None)) is None:
                queue.popleft()
                follow_ups = self._look_for_second_fault(faulty)
            else:
                failures = self._try(tier, faulty)
                if self._best and _keeps_interface(self._best.draft.plan):
                    return
                follow_ups = self._partly_cured(faulty, failures)
            queue.extendleft(reversed(follow_ups))

    def _try(self, tier: list[Draft], faulty: _FailingDraft) -> list[GradedDraft]:
        """Tries drafts until one passes, and keeps that as the best. Returns those that failed."""
        self._record.step("try remedies")
        waiting, failures = deque(tier), []
        while waiting:
            draft = waiting.popleft()
            if draft.plan in self._failed or (self._best and not _keeps_interface(draft.plan)):
                continue
            self._verifier.prefetch(list(waiting))
            grade = self._verifier.first(draft)
            if grade.passed:
                self._record.step("verify")
                grade = self._verified(draft)
            result = self._attempted(draft, grade)
            if grade.passed:
                self._best = result
                break
            failures.append(result)
            if _helps(result, faulty.result) and (wider := self._in_more_places(draft, faulty)):
                waiting.appendleft(wider)
        return failures

    def _in_more_places(self, draft: Draft, faulty: _FailingDraft) -> Draft | None:
        base = faulty.result.draft
        added = draft.plan[len(base.plan) :]
        wider = tuple(places.widened(base.problem.graph, each) or each for each in added)
        return None if wider == added else self._drafter.draft((*base.plan, *wider))

    def _partly_cured(
        self, faulty: _FailingDraft, failures: list[GradedDraft]
    ) -> list[_FailingDraft]:
        """Of the drafts that failed, those that cured something, each with what is still wrong."""
        base = faulty.result
        advanced = [each for each in failures if self._has_advanced(base, each)]
        refused = [
            each for each in failures if each not in advanced and _has_new_refusal(each, base)
        ]
        cured_a_cut = [each for each in failures if _has_grounds(each, base, "cut")]
        cured_a_cut = [each for each in cured_a_cut if each.grade.outputs]
        # Only a draft that has advanced is sure to show a fault that is not of our making.
        report = bool(advanced and faulty.findings)
        deeper = self._diagnose(advanced or cured_a_cut, faulty, report=report)
        faulty.failures += [each for each in failures if each not in advanced]
        return [
            *deeper,
            *(_FailingDraft(each, (), self._mending_refusals(each, ())) for each in refused),
        ]

    def _look_for_second_fault(self, faulty: _FailingDraft) -> list[_FailingDraft]:
        """One remedy cannot cure two faults, and the second may not have been found."""
        base = faulty.result
        changed = [each for each in faulty.failures if _error(each) < _error(base) / 2]
        placed_roughly = any(is_race(each) and not each.proven for each in faulty.findings)
        if base.draft.problem.to_cure and placed_roughly and not changed:
            return self._diagnose([base], faulty, report=False)
        ran = [each for each in faulty.failures if each.grade.outputs]
        return self._diagnose(changed or ran[:1], faulty, report=False)

    def _diagnose(
        self, failures: list[GradedDraft], before: _FailingDraft, *, report: bool
    ) -> list[_FailingDraft]:
        """Diagnoses the least wrong of these drafts, and gives it if it has a fault that is new."""
        if self._best or not failures or len(self._diagnosed) >= _MOST_DIAGNOSES:
            return []
        result = min(failures, key=_error)
        in_full = result is before.result
        most_times = 2 if in_full else 1  # The first diagnosis may have stopped early.
        if self._diagnosed.count(result) >= most_times:
            return []
        self._diagnosed.append(result)
        own_record = self._diagnosis(result, to_cure=not in_full)
        found, known = own_record.findings().findings, [_identity(each) for each in before.findings]
        if found and all(_identity(finding) in known for finding in found):
            return []
        if report:
            for fault in own_record.faults:
                if _identity(own_record.finding(fault)) not in known:
                    after = show_plan(result.draft.plan)
                    self._record.keep(dataclasses.replace(fault, uncovered_by=after))
        return [self._with_remedies(result, found)]

    def _diagnosis(self, result: GradedDraft, *, to_cure: bool) -> Record:
        """Diagnoses a draft on the input that failed. A smaller one first lends its envelope."""
        assert result.grade.failed_on is not None
        failed, origin = result.grade.failed_on.setup.sample, result.grade.failed_on.setup.origin
        grown = origin and size_of(origin.feeds) < size_of(failed.feeds)
        samples = [origin, failed] if origin and grown else [failed]
        problem = dataclasses.replace(
            result.draft.problem, samples=samples, good=None, engine_file="", actual={}
        )
        problem = dataclasses.replace(problem, to_cure=problem.to_cure and to_cure)
        own_record = Record(self._record.budget, parent=self._record)
        context = self._session.context(problem.graph, own_record)
        if problem.to_cure and result.grade.runs_differ:
            trial = WholeModel(context, problem).trial_of(result.grade.failed_on.setup)
            if race := race_in(trial, result.grade.outputs):
                own_record.keep(race)
                return own_record
        diagnose(problem, context, own_record)
        self._session.engines.budget.check_time()
        return own_record

    def _with_remedies(self, result: GradedDraft, findings: Sequence[Finding]) -> _FailingDraft:
        self._drafter.learn(findings)
        self._verifier.reruns.expect(findings)
        tiers = self._tiers(result, findings)
        # A failure that a mark hides lies in fusion, where a barrier changes less.
        if result.grade.status in REFUSED and not all(f.hidden_by for f in findings):
            if all(finding.nodes and not finding.cured_by for finding in findings):
                tiers = itertools.takewhile(lambda _: not self._refusals.is_hopeless, tiers)
                tiers = itertools.chain(self._mending_refusals(result, findings), tiers)
        return _FailingDraft(result, findings, tiers)

    def _mending_refusals(
        self, base: GradedDraft, findings: Sequence[Finding]
    ) -> Iterator[list[Draft]]:
        self._record.step("try remedies")
        yield from ([built.draft] for built in self._refusals.drafts(base, findings))

    def _refusals_in(self, result: GradedDraft) -> Sequence[Finding]:
        self._refusals_diagnosed += 1
        if self._refusals_diagnosed > _MOST_REFUSALS_DIAGNOSED:
            return ()
        findings = self._diagnosis(result, to_cure=True).findings().findings
        self._drafter.learn(findings)
        return findings

    def _tiers(self, base: GradedDraft, findings: Sequence[Finding]) -> Iterator[list[Draft]]:
        """Each draft has one remedy for every finding: its next, or else its last."""
        plan = base.draft.plan
        of_range = [f for f in findings if f.cause in ("overflow", "clamped constant")]
        faults: list[Finding | None] = [f for f in findings if f not in of_range[1:]] or [None]
        latest: dict[int, Remedy] = {}
        for tier in itertools.zip_longest(*(self._remedies(base, f) for f in faults), fillvalue=()):
            plans = []
            for row in itertools.zip_longest(*tier):
                latest.update((i, remedy) for i, remedy in enumerate(row) if remedy)
                plans.append((*plan, *dict.fromkeys(latest[i] for i in sorted(latest))))
            latest.update((i, options[0]) for i, options in enumerate(tier) if options)
            fresh = [each for each in dict.fromkeys(plans) if each not in self._failed]
            yield [draft for each in fresh if (draft := self._drafter.draft(each))]

    def _remedies(self, base: GradedDraft, finding: Finding | None) -> Iterator[list[Remedy]]:
        """The remedies that apply to this finding, tier by tier."""
        plan, trial = base.draft.plan, self._verifier.inputs[0].trial
        problem = self._drafter.problem(plan) or base.draft.problem
        place = None
        if finding is not None and base.grade.status is Status.RAN:
            place = FirstPlace.of(finding, trial, plan, self._drafter, self._session)
        engine = self._session.engine
        for tier in remedies_for(finding, problem, trial, self._forced, engine, place):
            if base.grade.status is Status.PARSE_ERROR:  # The parser reads no build flags.
                tier = [remedy for remedy in tier if remedy.kind != "setting"]
            if usable := [r for r in tier if r not in plan and self._drafter.problem((*plan, r))]:
                yield usable

    def _trimmed(self, cure: GradedDraft, original: GradedDraft, faults: int) -> GradedDraft:
        self._record.step("trim")
        trimmer = Trimmer(cure, self._drafter, self._verifier, self._passing)
        first_to_run = next((e for e in (original, *self._diagnosed) if e.grade.outputs), None)
        with contextlib.suppress(InconclusiveError):
            # A remedy can be left over from a first guess only if another followed it.
            if self._diagnosed or len(cure.draft.plan) > max(faults, 1):
                trimmer.drop_needless_remedies()
            trimmer.keep_fewest_in_float32()
            if first_to_run:
                trimmer.lighten_barriers(first_to_run.draft)
        return trimmer.best

    def _passing(self, plan: Plan) -> GradedDraft | None:
        if plan in self._failed or (draft := self._drafter.draft(plan)) is None:
            return None
        grade = self._verified(draft)
        return self._attempted(draft, grade) if grade.passed else None

    def _verified(self, draft: Draft) -> Grade:
        """A race takes several drafts, so the look inside is left to the file, until that fails."""
        if any(remedy.grounds == "race" for remedy in draft.plan) and self.file_is_checked:
            return self._verifier.by_outputs(draft)
        return self._verifier.full(draft)

    def _attempted(self, draft: Draft, grade: Grade) -> GradedDraft:
        if not grade.passed:
            self._failed.add(draft.plan)
        passed = "works" if grade.status is Status.RAN else "builds"
        self._attempts.append(Attempt(show_plan(draft.plan), grade.objection or passed))
        return GradedDraft(draft, grade)

    def _has_advanced(self, base: GradedDraft, result: GradedDraft) -> bool:
        """Whether what was wrong is gone, and something else stands in the way."""
        before, after = base.grade, result.grade
        if before.status in (Status.RAN, Status.BUILT):
            if after.status is not Status.RAN:
                return False
            return after.failed_on is not before.failed_on or _wrong(after) < _wrong(before)
        later = _STAGES[_STAGES.index(before.status) + 1 :] if before.status in _STAGES else ()
        if after.status not in (Status.RAN, Status.BUILT, *later):
            return False
        return not self._verifier.likeness(result.draft).objection


def _keeps_interface(plan: Plan) -> bool:
    return all(remedy.keeps_interface for remedy in plan)


def _has_grounds(result: GradedDraft, base: GradedDraft, *grounds: str) -> bool:
    return any(remedy.grounds in grounds for remedy in result.draft.plan[len(base.draft.plan) :])


def _helps(result: GradedDraft, base: GradedDraft) -> bool:
    if not result.grade.outputs:
        return False
    return _has_grounds(result, base, "cut", "race") or _error(result) < _HELPS * _error(base)


def _has_new_refusal(result: GradedDraft, base: GradedDraft) -> bool:
    """Whether the engine refuses nodes that replace others, or that it never got to before."""
    added = result.draft.plan[len(base.draft.plan) :]
    replaced = any(remedy.kind in ("rewrite", "general", "save") for remedy in added)
    return replaced and result.grade.status in REFUSED


def _wrong(grade: Grade) -> set[str]:
    return {name for name, found in grade.outputs.items() if not found.right}


def _error(result: GradedDraft) -> float:
    return max((found.error for found in result.grade.outputs.values()), default=math.inf)


def _identity(finding: Finding) -> tuple[bool, set[str]]:
    """A node that was refused and is now wrong has another fault."""
    return finding.kind == "unsupported", {node.name for node in finding.nodes}
