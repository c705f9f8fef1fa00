"""The only place that makes a verdict.

Any finding makes it `diverge`, or `fails` if the engine gave no values. With none, it is `agree` if
the run has ended, outputs were compared, and every check passed. All else is `inconclusive`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from bisect_trt.core.experiment import EngineInfo
from bisect_trt.core.findings import CheckRecord, Findings, Reach, finite_or_none
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Origin
from bisect_trt.diagnose.explain import build_only, checklist, verdicts
from bisect_trt.diagnose.fault import ShapeDependence

UNDECIDED = Findings("inconclusive", summary=verdicts.NOT_ENDED, complete=False)


def decide(
    facts: Findings,
    results: Sequence[CheckResult],
    *,
    ended: bool,
    gave_no_values: bool,
    shapes: ShapeDependence | None,
) -> Findings:
    """Gives `facts`, which is all that the run has recorded, its verdict and summary."""
    stops = [result for result in results if result.cut_short]
    facts = replace(facts, complete=ended and not stops)
    if any(result.check for result in results):
        facts = replace(_with_covers(facts, results), checks=_listed(results))

    if facts.findings:
        return replace(
            facts,
            verdict="fails" if gave_no_values else "diverge",
            summary=verdicts.of_findings(facts.findings),
            warnings=tuple(dict.fromkeys((*facts.warnings, *_left_open(results)))),
        )
    if (against := objection(results)) and not against.waived:
        summary = verdicts.no_node(facts.outputs, against.reason, shapes)
        return replace(facts, verdict="inconclusive", summary=summary, next_step=against.next_step)
    if ended and against:  # With --build-only, all that is lacking is what the user waived.
        summary, next_step = build_only.builds(_engines(results))
        facts = replace(facts, verdict="inconclusive", summary=summary, next_step=next_step)
        return replace(facts, only_built=True)
    compared = [result for result in results if result.check == "outputs" and result.run]
    if not ended or not compared:
        return replace(facts, verdict="inconclusive", summary=verdicts.NOT_ENDED, complete=False)

    assert compared[0].run is not None
    return replace(
        facts,
        verdict="agree",
        summary=verdicts.agree(_engines(results)),
        warnings=tuple(dict.fromkeys((*facts.warnings, *verdicts.beside_agreement(compared)))),
        reach=_reach(results),
        checklist=checklist.in_full(compared[0].run),
        checklist_in_brief=checklist.in_brief(compared[0].run),
    )


def objection(results: Iterable[CheckResult]) -> CheckResult | None:
    """Of the results that stand in the way of `agree`, the one that tells the user most."""

    def rank(result: CheckResult) -> tuple[bool, ...]:
        return (
            result.waived,
            not result.cut_short,
            result.state != "failed",
            result.check != "actual",
        )

    return min((result for result in results if result.state != "passed"), key=rank, default=None)


def _left_open(results: Sequence[CheckResult]) -> list[str]:
    """Warnings, beside findings, of work left undone. After a symptom, only stops are told."""
    said = [verdicts.more_to_find(r.reason, r.next_step) for r in results if r.cut_short]
    if not any(result.shows_symptom for result in results):
        explained = [
            result.run for result in results if result.check == "rounding" and result.fault
        ]
        undone = (r for r in results if r.state == "not done" and not (r.cut_short or r.waived))
        said += [result.reason for result in undone if result.run not in explained][:1]
    return said


def _by_subject(results: Iterable[CheckResult]) -> list[list[CheckResult]]:
    groups: dict[object, list[CheckResult]] = {}
    for result in results:
        if result.subject is not None:
            groups.setdefault((result.subject.origin, result.subject.model), []).append(result)
    return list(groups.values())


def _engines(results: Sequence[CheckResult]) -> list[EngineInfo]:
    subjects = (group[0].subject for group in _by_subject(results))
    return [s.model.context.engine for s in subjects if s and s.origin is Origin.OUR_BUILD]


def _with_covers(facts: Findings, results: Sequence[CheckResult]) -> Findings:
    """The inputs on which every subject that ran was compared."""
    groups = ([r.covered for r in group if r.covered] for group in _by_subject(results))
    each = [covered for covered in groups if covered] or [[]]
    shared = set(each[0]).intersection(*each)
    covered = [pair for pair in each[-1] if pair in shared]
    return replace(
        facts,
        covers=tuple(line for line, _ in covered),
        covered=tuple(brief for _, brief in covered),
    )


def _reach(results: Sequence[CheckResult]) -> Reach:
    """The smallest fault that would show: by a subject's best check, in the worst subject."""
    groups = ([r.reach for r in group if r.reach] for group in _by_subject(results))
    each = [
        Reach(
            _least(reach.error for reach in reaches),
            _least(reach.worst for reach in reaches),
            _least(reach.at_outputs for reach in reaches),
            max(reach.stretches for reach in reaches),
            sum(reach.runs for reach in reaches),
            reaches[0].by_criterion,
        )
        for reaches in groups
        if reaches
    ]
    return max(each, key=lambda reach: math.inf if reach.error is None else reach.error)


def _least(errors: Iterable[float | None]) -> float | None:
    return finite_or_none(min((error for error in errors if error is not None), default=math.inf))


def _listed(results: Sequence[CheckResult]) -> tuple[CheckRecord, ...]:
    """Results that differ only in their input share an entry."""
    inputs: dict[CheckRecord, list[str]] = {}
    for result in results:
        if result.subject is not None:
            subject = verdicts.title_of(result.subject)
            entry = CheckRecord(result.check, subject, result.state, reason=result.reason)
            labels = inputs.setdefault(entry, [])
            if result.run is not None:
                labels.append(result.run.setup.sample.label)
    return tuple(replace(entry, inputs=tuple(labels)) for entry, labels in inputs.items())
