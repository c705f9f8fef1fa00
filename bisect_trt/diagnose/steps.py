"""The diagnosis, from end to end."""

from __future__ import annotations

import functools

from bisect_trt.diagnose.classify import agreement, number_formats, saturation
from bisect_trt.diagnose.classify.unsupported import find_failures
from bisect_trt.diagnose.classify.wrong_values import Circumstances
from bisect_trt.diagnose.divergence import find_faults
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.wording import engine_title
from bisect_trt.diagnose.locate.good_model import study_good_model
from bisect_trt.diagnose.problem import Problem, Session
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reduce import bodies
from bisect_trt.diagnose.reproduce import baseline, shapes
from bisect_trt.diagnose.reproduce.data import on_random_data
from bisect_trt.diagnose.reproduce.observe import Reproduction, is_race, reproduce
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.engines.feeds import in_engine_types
from bisect_trt.errors import InconclusiveError, UnfitError
from bisect_trt.experiment import Status
from bisect_trt.findings import Findings


def diagnose(problem: Problem, session: Session, record: Record) -> Findings:
    try:
        record.step("reproduce")
        record.model = model = WholeModel(session.context(problem.graph, record), problem)
        seen = reproduce(model, record)
        _check_types(seen, record)
        bad = next((reproduction for reproduction in seen if reproduction.bad), None)
        if problem.engine_file:
            agreement.check_engine_file(problem, bad or seen[0], record)
        if bad is None:
            _when_nothing_is_wrong(model, seen, record)
        else:
            _when_something_is_wrong(model, bad, session, record)
        if record.faults:
            record.conclude()
    except (InconclusiveError, UnfitError) as stop:
        record.cut_short(stop.problem, stop.next_step)
    return record.findings()


def _when_something_is_wrong(
    model: WholeModel, bad: Reproduction, session: Session, record: Record
) -> None:
    if bad.observation.symptom:
        agreement.export_fault(bad, model.problem.judge, record)
    if bad.acceptable is False and not bad.observation.symptom:
        record.add(agreement.beyond_tolerance(bad), "diverge")
        return

    bad, passing = shapes.smallest_failing_shape(model, bad, record)
    trial, observation = bad.trial, bad.observation
    real_data = bool(observation.symptom) and not (bad.setup.sample.random or is_race(bad))
    tried_random, on_random = on_random_data(trial) if real_data else (False, None)
    by_shape = shapes.dependence_on_shape(model, bad, passing)  # The first to need another engine.
    if by_shape is not None:
        record.remember_shapes(by_shape.summary)
    if fault := bad.model_fault:
        record.amend(record.add(fault, "fails"), shapes=by_shape)
        return

    base = baseline.compare_with_copy(trial, observation)

    def blame_the_file() -> None:
        fault = baseline.file_fault(trial, observation, base.cured_by)
        number = record.add(fault, "fails" if observation.outcome.failed else "diverge")
        record.amend(number, shapes=by_shape, rate=bad.rate)

    if base.in_file:
        blame_the_file()
    if base.trial is None:
        return
    unsteady = bad.rate is not None and bad.rate.wrong == bad.rate.trials
    about = Circumstances(
        study_good_model(base.trial, model.problem, session, record),
        None if unsteady else bad.rate,
        by_shape,
        on_random,
        tried_random,
        unsteady,
        functools.partial(
            bodies.look_inside, session=session, diagnose=functools.partial(_aside, session)
        ),
    )
    if base.in_file:  # What was learnt of the symptom was learnt of the file's own fault.
        about = Circumstances(about.good, look_inside=about.look_inside)
    try:
        if base.observation.outcome.failed:
            find_failures(base.trial, base.observation.outcome, about, session, record)
        else:
            find_faults(base.trial, base.observation, about, record)
    finally:
        if base.cured_by and not base.in_file:
            needs = (
                f"It needs {listing(map(baseline.culprit_of, base.cured_by))}, right as that is."
            )
            for number, fault in enumerate(record.faults):
                record.amend(
                    number, cured_by=base.cured_by, remarks=(needs, *fault.finding.remarks)
                )
            if not record.faults:
                blame_the_file()


def _check_types(seen: list[Reproduction], record: Record) -> None:
    """Refuses a sample of the user's that the engine cannot take, and notes any conversion."""
    for reproduction in (each for each in seen if each.setup.origin is None):
        feeds = reproduction.setup.sample.feeds
        for name, value in in_engine_types(feeds, reproduction.observation.outcome.types).items():
            if value.dtype != feeds[name].dtype:
                record.note(f"The engine takes '{name}' as {value.dtype}, not {feeds[name].dtype}.")


def _when_nothing_is_wrong(model: WholeModel, seen: list[Reproduction], record: Record) -> None:
    for reproduction in seen:
        number_formats.warn_of_ranges(reproduction.trial, record)
    saturation.warn(seen[0].trial, record)
    if seen[0].observation.outcome.status is Status.BUILT:
        engine = model.context.engine
        record.close(
            "inconclusive",
            f"{engine_title(engine)} parses and builds the model, but cannot compare results: "
            f"{engine.cannot_run}.",
            "Run the same command on a machine with an NVIDIA GPU.",
        )
        return
    shapes.warn_if_rows_mix(model, seen, record)
    for reproduction in seen:
        if fault := agreement.export_fault(reproduction, model.problem.judge, record):
            fault = saturation.explains_expected(fault) or fault
        ruined = number_formats.ruined(reproduction.observation.comparisons)
        if fault is None and ruined and reproduction.acceptable is None:
            fault = number_formats.loss_of_digits(
                reproduction.trial, reproduction.observation, ruined
            )
        if fault is not None:
            record.add(fault, "diverge")
            return
    agreement.conclude_agreement(model.problem, seen, record)


def _aside(session: Session, problem: Problem) -> Findings:
    """A diagnosis of part of a model, which adds nothing to the main one's record."""
    return diagnose(problem, session, Record(session.engines.budget))
