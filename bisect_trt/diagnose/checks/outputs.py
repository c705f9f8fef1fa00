"""Every output is the reference's, to within rounding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import coverage, reasons
from bisect_trt.diagnose.reproduce.closer_look import reach_of_outputs
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.experiment import Status
from bisect_trt.findings import Reach, finite_or_none
from bisect_trt.numerics.rounding import is_float
from bisect_trt.trial.flaky import same_outcome


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    for seen in subject.seen:
        if seen.invalid or seen.apart:
            continue  # Another check fails, and no values were compared.
        if seen.observation.outcome.status is Status.BUILT:
            waived = subject.model.problem.build_only
            yield CheckResult("not done", seen, *reasons.not_run(subject), waived=waived)
        elif seen.observation.outcome.status is Status.RAN:
            yield replace(_judged(subject, seen), covered=coverage.covered(seen))


def _judged(subject: Subject, seen: Reproduction) -> CheckResult:
    observation = seen.observation
    if observation.symptom and seen.acceptable is None:
        return CheckResult("failed", seen, *reasons.wrong_outputs(subject, seen))
    if not observation.comparisons:
        return CheckResult("not done", seen, *reasons.NO_TENSOR_OUTPUT)
    if seen.unjudged and not subject.model.problem.held_to_float:
        return CheckResult("not done", seen, *reasons.unjudged(subject, seen))
    return CheckResult("passed", seen, reach=_reach(subject, seen))


def _reach(subject: Subject, seen: Reproduction) -> Reach | None:
    """None for an engine file that computes just what our build does, and so shares its reach."""
    outcome = seen.observation.outcome
    if (ours := subject.rebuilt(seen)) and same_outcome(outcome, ours.observation.outcome):
        if all(is_float(value.dtype) for value in outcome.tensors.values()):
            return None
    error = finite_or_none(reach_of_outputs(seen))
    return Reach(error, error, error, 0, seen.runs, by_criterion=seen.acceptable is not None)
