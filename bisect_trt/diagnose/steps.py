"""The diagnosis, from end to end."""

from __future__ import annotations

import functools

from bisect_trt.diagnose.classify import agreement, number_formats, saturation
from bisect_trt.diagnose.classify.unsupported import find_failures
from bisect_trt.diagnose.classify.wrong_values import Context
from bisect_trt.diagnose.divergence import find_faults
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.wording import engine_title
from bisect_trt.diagnose.locate.good_model import study_sibling
from bisect_trt.diagnose.problem import Problem, Workshop
from bisect_trt.diagnose.record import Casebook
from bisect_trt.diagnose.reduce import bodies
from bisect_trt.diagnose.reproduce import baseline, shapes
from bisect_trt.diagnose.reproduce.data import on_random_data
from bisect_trt.diagnose.reproduce.observe import Observation, is_race, reproduce
from bisect_trt.diagnose.reproduce.whole_model import Stage
from bisect_trt.engines.feeds import in_engine_types
from bisect_trt.errors import InconclusiveError, UnfitError
from bisect_trt.experiment import Status
from bisect_trt.findings import Findings


def diagnose(problem: Problem, workshop: Workshop, book: Casebook) -> Findings:
    try:
        book.step("reproduce")
        book.stage = stage = Stage(workshop.lab(problem.graph, book), problem)
        seen = reproduce(stage, book)
        _check_types(seen, book)
        bad = next((observation for observation in seen if observation.bad), None)
        if problem.engine_file:
            agreement.check_engine_file(problem, bad or seen[0], book)
        if bad is None:
            _when_nothing_is_wrong(stage, seen, book)
        else:
            _when_something_is_wrong(stage, bad, workshop, book)
        if book.cases:
            book.conclude()
    except (InconclusiveError, UnfitError) as stop:
        book.cut_short(stop.problem, stop.next_step)
    return book.findings()


def _when_something_is_wrong(
    stage: Stage, bad: Observation, workshop: Workshop, book: Casebook
) -> None:
    if bad.sighting.symptom:
        agreement.export_fault(bad, stage.problem.judge, book)
    if bad.acceptable is False and not bad.sighting.symptom:
        book.add(agreement.beyond_tolerance(bad), "diverge")
        return

    bad, passing = shapes.smallest_failing_shape(stage, bad, book)
    scene, sighting = bad.scene, bad.sighting
    real_data = bool(sighting.symptom) and not (bad.trial.sample.random or is_race(bad))
    tried_random, on_random = on_random_data(scene) if real_data else (False, None)
    by_shape = shapes.dependence_on_shape(stage, bad, passing)  # The first to need another engine.
    if by_shape is not None:
        book.remember_shapes(by_shape.summary)
    if fault := bad.model_fault:
        book.amend(book.add(fault, "fails"), shapes=by_shape)
        return

    base = baseline.compare_with_copy(scene, sighting)

    def blame_the_file() -> None:
        case = baseline.file_fault(scene, sighting, base.cured_by)
        number = book.add(case, "fails" if sighting.outcome.failed else "diverge")
        book.amend(number, shapes=by_shape, rate=bad.rate)

    if base.in_file:
        blame_the_file()
    if base.scene is None:
        return
    unsteady = bad.rate is not None and bad.rate.wrong == bad.rate.trials
    context = Context(
        study_sibling(base.scene, stage.problem, workshop, book),
        None if unsteady else bad.rate,
        by_shape,
        on_random,
        tried_random,
        unsteady,
        functools.partial(
            bodies.look_inside, workshop=workshop, diagnose=functools.partial(_aside, workshop)
        ),
    )
    if base.in_file:  # What was learnt of the symptom was learnt of the file's own fault.
        context = Context(context.sibling, look_inside=context.look_inside)
    try:
        if base.sighting.outcome.failed:
            find_failures(base.scene, base.sighting.outcome, context, workshop, book)
        else:
            find_faults(base.scene, base.sighting, context, book)
    finally:
        if base.cured_by and not base.in_file:
            needs = (
                f"It needs {listing(map(baseline.culprit_of, base.cured_by))}, right as that is."
            )
            for number, case in enumerate(book.cases):
                book.amend(number, cured_by=base.cured_by, remarks=(needs, *case.finding.remarks))
            if not book.cases:
                blame_the_file()


def _check_types(seen: list[Observation], book: Casebook) -> None:
    """Refuses a sample of the user's that the engine cannot take, and notes any conversion."""
    for observation in (each for each in seen if each.trial.origin is None):
        feeds = observation.trial.sample.feeds
        for name, value in in_engine_types(feeds, observation.sighting.outcome.types).items():
            if value.dtype != feeds[name].dtype:
                book.note(f"The engine takes '{name}' as {value.dtype}, not {feeds[name].dtype}.")


def _when_nothing_is_wrong(stage: Stage, seen: list[Observation], book: Casebook) -> None:
    for observation in seen:
        number_formats.warn_of_ranges(observation.scene, book)
    saturation.warn(seen[0].scene, book)
    if seen[0].sighting.outcome.status is Status.BUILT:
        engine = stage.lab.engine
        book.close(
            "inconclusive",
            f"{engine_title(engine)} parses and builds the model, but cannot compare results: "
            f"{engine.cannot_run}.",
            "Run the same command on a machine with an NVIDIA GPU.",
        )
        return
    shapes.warn_if_rows_mix(stage, seen, book)
    for observation in seen:
        if case := agreement.export_fault(observation, stage.problem.judge, book):
            case = saturation.explains_expected(case) or case
        ruined = number_formats.ruined(observation.sighting.comparisons)
        if case is None and ruined and observation.acceptable is None:
            case = number_formats.loss_of_digits(observation.scene, observation.sighting, ruined)
        if case is not None:
            book.add(case, "diverge")
            return
    agreement.conclude_agreement(stage.problem, seen, book)


def _aside(workshop: Workshop, problem: Problem) -> Findings:
    """A diagnosis of part of a model, which adds nothing to the main one's record."""
    return diagnose(problem, workshop, Casebook(workshop.bench.budget))
