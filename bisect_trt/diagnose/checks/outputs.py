"""Every output is the reference's, to within rounding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bisect_trt.core.experiment import Status
from bisect_trt.core.findings import Reach, finite_or_none
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Origin, Subject
from bisect_trt.diagnose.explain import coverage, reasons
from bisect_trt.diagnose.reproduce import reference_limits, undefined
from bisect_trt.diagnose.reproduce.closer_look import reach_of_outputs
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.numerics.rounding import is_float
from bisect_trt.thresholds import TELLING_FACTOR
from bisect_trt.trial.expected import Strict
from bisect_trt.trial.flaky import same_outcome


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    for run in subject.runs:
        if run.invalid or run.apart:
            continue  # Another check fails, and no values were compared.
        if run.observation.outcome.status is Status.BUILT:
            waived = subject.model.problem.build_only
            yield CheckResult("not done", run, *reasons.not_run(subject), waived=waived)
        elif run.observation.outcome.status is Status.RAN:
            yield replace(_judged(subject, run), covered=coverage.covered(run))


def _judged(subject: Subject, run: ModelRun) -> CheckResult:
    observation = run.observation
    if observation.symptom and run.criterion is Criterion.NOT_APPLIED:
        return CheckResult("failed", run, *reasons.wrong_outputs(subject, run))
    if (ours := subject.rebuilt(run)) and (name := _further_off(run, ours)):
        return CheckResult("failed", run, *reasons.further_off(name, run, ours))
    if blind := _shows_nothing(run):
        return CheckResult("not done", run, *blind)
    if run.unjudged and not subject.model.problem.held_to_float:
        return CheckResult("not done", run, *reasons.unjudged(subject, run))
    return CheckResult("passed", run, reach=_reach(subject, run))


def _further_off(theirs: ModelRun, ours: ModelRun) -> str | None:
    """An output of the user's engine file that is far worse than rounding made it in our build."""
    if theirs.criterion is not Criterion.NOT_APPLIED:
        return None
    own = ours.observation.comparisons
    far = [
        name
        for name, found in theirs.observation.comparisons.items()
        if name in own and found.right and found.error > TELLING_FACTOR * own[name].error
    ]
    strictly = theirs.trial.held_to(Strict(tuple(far))).judge(theirs.observation.outcome, far)
    return next(iter(strictly.symptom.wrong), None)


def _shows_nothing(run: ModelRun) -> reasons.Said | None:
    """Why outputs that match are no evidence, by any criterion."""
    trial, graph, compared = run.trial, run.trial.graph, run.observation.comparisons
    if run.void:
        return reasons.void_input(run)
    if not compared:
        return reasons.NO_TENSOR_OUTPUT
    if missing := [name for name in graph.outputs if name not in compared]:
        return reasons.not_compared(missing)
    if tensor := undefined.only_nan(trial):
        return reasons.only_nan(run, tensor)
    if unknown := reference_limits.unknown_in(trial):
        behind = set(graph.written_by(graph.descendants(unknown))).intersection(graph.outputs)
        if not behind <= run.setup.sample.expected.keys():  # If so, `expected` judges them.
            return reasons.unknown_nodes(trial.names(unknown))
    if drawn := [name for name in graph.outputs if graph.producer.get(name) in graph.random]:
        return reasons.random_outputs(drawn)
    return None


def _reach(subject: Subject, run: ModelRun) -> Reach | None:
    """None for an engine file that computes just what our build does, and so shares its reach."""
    outcome = run.observation.outcome
    if (ours := subject.rebuilt(run)) and same_outcome(outcome, ours.observation.outcome):
        if all(is_float(value.dtype) for value in outcome.tensors.values()):
            return None
    error = finite_or_none(reach_of_outputs(run))
    worst = None if subject.origin is Origin.ENGINE_FILE else error
    return Reach(
        error,
        worst,
        error,
        0,
        run.times_run,
        by_criterion=run.criterion is not Criterion.NOT_APPLIED,
    )
