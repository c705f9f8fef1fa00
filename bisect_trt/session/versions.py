"""Diagnoses under one interpreter, and asks every other whether it shows the same faults."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from bisect_trt.core.experiment import Form, Status
from bisect_trt.core.findings import VersionResult
from bisect_trt.diagnose import diagnose, our_build
from bisect_trt.diagnose.checks import run_checks
from bisect_trt.diagnose.classify.conversion import ConversionLoss
from bisect_trt.diagnose.classify.out_of_range import OutOfRange
from bisect_trt.diagnose.classify.quantisation import QuantisationLoss
from bisect_trt.diagnose.classify.saturation import Saturation
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.samples import reproduce
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.diagnose.verdict import objection
from bisect_trt.engines.budget import Budget
from bisect_trt.session.accuracy import study_of
from bisect_trt.session.start import Session
from bisect_trt.trial import Context, Trial, flaky


def diagnose_under_each(
    problem: Problem, sessions: Sequence[Session], record: Record
) -> tuple[WholeModel, Session]:
    """Takes the interpreters in order until one has a fault, and returns that one's session."""
    unsure = None
    with record.under_way():
        for session in sessions:
            record.set(environment=session.environment())
            study = functools.partial(study_of, problem, session)
            context = session.context(problem.graph, record)
            model = diagnose(problem, context, record, study)
            if record.faults:
                break
            if unsure is None and record.objection:
                unsure = session
    if unsure and not record.faults:
        record.set(environment=unsure.environment())
    if len(sessions) > 1 and record.faults:
        record.step("compare versions")
        contexts = {each.python: each.context(problem.graph, record) for each in sessions}
        checked = functools.cache(lambda python: _by_every_check(model, contexts[python]))
        for fault in filter(_is_the_engines, record.faults):
            rows = tuple(_result(fault, python, contexts[python], checked) for python in contexts)
            fine = [row.python for row in rows if row.whole in ("right", "builds")]
            best = contexts[fine[-1]].engine if fine and session.python not in fine else None
            record.keep(dataclasses.replace(fault, versions=rows, right_on=best))
    return model, session


def _is_the_engines(fault: Fault) -> bool:
    by_reference = isinstance(fault, QuantisationLoss | Saturation | ConversionLoss | OutOfRange)
    return not by_reference and fault.kind not in ("model", "export", "caller")


def _by_every_check(model: WholeModel, context: Context) -> str:
    """Of the engine. What the user gave beside the model says nothing of a version."""
    samples = [dataclasses.replace(sample, expected={}) for sample in model.problem.samples]
    problem = dataclasses.replace(model.problem, samples=samples, actual={}, unhonoured=())
    unheard = context.for_graph(problem.graph, Record(Budget()))
    runs = reproduce(WholeModel(unheard, problem))
    if (against := objection(run_checks(our_build(runs[0].model, runs)))) is None:
        return "right"
    return "wrong" if against.state == "failed" else "unknown"


def _result(
    fault: Fault, python: str, context: Context, checked: Callable[[str], str]
) -> VersionResult:
    """The minimal model first, since it is quick, and then the whole one."""

    def state(trial: Trial) -> str:
        again = Trial(context, trial.experiment, trial.spans, trial.repeats)
        observed = again.observe()
        if observed.outcome.status is Status.RAN and not observed.symptom:
            # It may only have become rarer.
            observed = flaky.repeat_runs(again, observed, context.engine.repeat_seconds).observation
        if (status := observed.outcome.status) in (Status.OUT_OF_MEMORY, Status.HARNESS_ERROR):
            return "unknown"
        if status is not Status.RAN:
            return "builds" if status is Status.BUILT else "fails"
        judged = all(each.right for each in observed.comparisons.values())
        if observed.symptom:
            return "wrong"
        return "right" if judged else "unknown"

    minimal = state(fault.cut) if fault.cut else "unknown"
    whole = state(fault.trial.but(form=Form.FILE))
    if whole == "right":
        whole = checked(python)
    return VersionResult(python, context.engine.title, minimal, whole)
