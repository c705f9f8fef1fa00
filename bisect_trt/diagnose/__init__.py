"""The method of a diagnosis.

1. Reproduce: run the user's model on the engine, and put what it gives to the checks in `checks/`.
2. Locate: if a check fails, narrow down which nodes may be the cause.
3. Reduce: cut those nodes out, and shrink them to the fewest that are wrong by themselves.
4. Prove: show that their wrong values give the symptom, and that right values there cure it.
5. Classify: find the kind of fault, and what hides or cures it.
6. Explain: put the facts into words, as a finding.

Steps give facts, and only this file records them. `verdict.py` turns the record into a verdict.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from bisect_trt.diagnose.checks import CHECKS, LAST_CHECKS, Check, run_checks
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Origin, Subject
from bisect_trt.diagnose.explain.actual import describe_actual
from bisect_trt.diagnose.explain.engine_file import layer_notes
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reduce.bodies import look_inside
from bisect_trt.diagnose.reproduce import engine_file
from bisect_trt.diagnose.reproduce.actual import compare_actual
from bisect_trt.diagnose.reproduce.observe import ModelRun, without_running
from bisect_trt.diagnose.reproduce.samples import reproduce
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.diagnose.search import faults_behind
from bisect_trt.diagnose.verdict import objection
from bisect_trt.errors import InconclusiveError, UnfitError
from bisect_trt.quantisation.study import Study
from bisect_trt.trial import Context


def diagnose(
    problem: Problem, context: Context, record: Record, study: Callable[[], Study] | None = None
) -> WholeModel:
    """Returns the model as it was run, with all that the reference has computed of it."""
    model = WholeModel(context, problem)
    ours = Subject(Origin.OUR_BUILD, model, (), study=study)
    with record.under_way():
        with _recording_stops(record):
            runs = reproduce(model)  # 1. Reproduce, and check.
            model = runs[0].model
            ours = our_build(model, runs, study=study)
            record.set(actual=describe_actual(ours.actual))
            results = judge(ours, record)
            if problem.engine_file:
                _judge_engine_file(ours, record)
            inside = functools.partial(
                look_inside, diagnose=functools.partial(_diagnose_separately, record)
            )
            for fault in faults_behind(results, inside):  # 2. Locate to 5. classify.
                record.keep(fault)  # 6. Explain.
        with _recording_stops(record):
            judge(ours, record, LAST_CHECKS)
    return model


def diagnose_without_engine(
    problem: Problem, context: Context, record: Record, why: UnfitError
) -> None:
    """What the reference alone can tell of the outputs that the user gave."""
    model = WholeModel(context, problem)
    runs, actual = [without_running(model, problem.samples[0])], compare_actual(model, ())
    record.set(actual=describe_actual(actual))
    not_run = why.problem, why.next_step
    judge(Subject(Origin.OUR_BUILD, model, runs, not_run=not_run, actual=actual), record)


def our_build(
    model: WholeModel, runs: Sequence[ModelRun], study: Callable[[], Study] | None = None
) -> Subject:
    actual = compare_actual(model, runs)
    return Subject(Origin.OUR_BUILD, model, runs, lambda each: each, actual=actual, study=study)


def judge(subject: Subject, record: Record, table: Sequence[Check] = CHECKS) -> list[CheckResult]:
    """Runs the checks, and records each result as it comes."""
    results = []
    with record.under_way():
        for result in run_checks(subject, table):
            record.checked(result)
            results.append(result)
    return results


def _judge_engine_file(ours: Subject, record: Record) -> None:
    """Its results count for the verdict, but only our own build can be searched."""
    if runs := engine_file.observe_file(ours.runs):
        layers = engine_file.layers_of_both(runs, ours.runs)
        record.set(engine_layers=tuple(layer_notes(*layers)))
        results = judge(Subject(Origin.ENGINE_FILE, ours.model, runs, rebuild=ours), record)
        engine_file.compare_with_rebuild(runs, ours.runs, passed=objection(results) is None)


@contextlib.contextmanager
def _recording_stops(record: Record) -> Iterator[None]:
    """A limit or an error ends this part of the work, and is recorded as a check not done."""
    try:
        yield
    except (InconclusiveError, UnfitError) as stop:
        record.cut_short(stop.problem, stop.next_step)


def _diagnose_separately(record: Record, problem: Problem, context: Context) -> list[Fault]:
    """Diagnoses the body of an If, Loop or Scan, and adds nothing to the main record."""
    own = Record(record.budget)
    diagnose(problem, context.for_graph(problem.graph, own), own)
    return own.faults
