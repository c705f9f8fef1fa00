"""The method, numbered as in docs/search.md. Steps give facts, and only this file records them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from bisect_trt.diagnose.classify import agreement, export, tactic
from bisect_trt.diagnose.classify.caller import find_mistake
from bisect_trt.diagnose.classify.saved_file import compare_with_copy, file_fault
from bisect_trt.diagnose.divergence import find_wrong_values
from bisect_trt.diagnose.explain import calling, verdicts
from bisect_trt.diagnose.explain.actual import describe_actual, unexplained, without_a_run
from bisect_trt.diagnose.explain.engine_file import layer_notes
from bisect_trt.diagnose.explain.stops import NoNodeError
from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.locate.good_model import GoodModel, study_good_model
from bisect_trt.diagnose.locate.locator import leads_in, leads_in_piece
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reduce.bodies import look_inside
from bisect_trt.diagnose.refusals import find_refusals
from bisect_trt.diagnose.reproduce import shapes
from bisect_trt.diagnose.reproduce.actual import ActualOutputs, compare_actual
from bisect_trt.diagnose.reproduce.closer_look import CloserLook, look_closer, tell_of
from bisect_trt.diagnose.reproduce.data import on_random_data
from bisect_trt.diagnose.reproduce.engine_file import check_engine_file, layers_of_both
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.diagnose.reproduce.samples import check_types, reproduce, worst_outputs
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InconclusiveError, UnfitError
from bisect_trt.experiment import Status
from bisect_trt.thresholds import CLEAR_EXCESS
from bisect_trt.trial import Context


def diagnose(problem: Problem, context: Context, record: Record) -> WholeModel:
    """Returns the model as it was run, with all that the reference has computed of it."""
    model = WholeModel(context, problem)
    try:
        seen = reproduce(model)  # 1. Reproduce.
        model, bad = seen[0].model, [each for each in seen if each.bad]
        record.set(covers=verdicts.covers(seen), covered=verdicts.covered(seen))
        check_types(seen)
        record.set(actual=describe_actual(actual := compare_actual(model, seen)))
        record.set(engine_layers=tuple(layer_notes(*layers_of_both((bad or seen)[0]))))
        check_engine_file((bad or seen)[0])
        wrong = next((each for each in bad if not each.only_misses_criterion), None)
        looks = [] if wrong else look_closer(seen)
        for fault in _search(wrong, record) if wrong else _beneath_rounding(seen, looks, record):
            record.keep(fault)  # 6. Explain.
        if any(fault.kind != "export" for fault in record.faults):
            record.conclude()
        elif seen[0].observation.outcome.status is Status.BUILT:
            _close_without_a_run(model, actual, record, verdicts.only_built(context.engine))
        else:
            _close_after_right_runs(seen, looks, actual, record)
    except (InconclusiveError, UnfitError) as stop:
        record.cut_short(stop.problem, stop.next_step)
    return model


def diagnose_without_engine(
    problem: Problem, context: Context, record: Record, why: UnfitError
) -> None:
    """What the reference alone can tell of the outputs that the user gave."""
    model = WholeModel(context, problem)
    record.set(actual=describe_actual(actual := compare_actual(model, ())))
    _close_without_a_run(model, actual, record, (why.problem, why.next_step))


def _close_without_a_run(
    model: WholeModel, actual: ActualOutputs | None, record: Record, why_not: tuple[str, str]
) -> None:
    inquiry = find_mistake(actual)
    for fault in filter(None, (*export.by_reference_alone(model), inquiry.fault)):
        record.keep(fault)
    if record.faults:
        record.warn(why_not[0])
        record.conclude()
    else:
        record.close("inconclusive", *without_a_run(actual, inquiry, why_not))


def _close_after_right_runs(
    seen: list[Reproduction], looks: list[CloserLook], actual: ActualOutputs | None, record: Record
) -> None:
    if (inquiry := find_mistake(actual)).fault:
        record.keep(inquiry.fault)
    if record.faults:
        record.conclude()
        return
    agreement.check(seen, looks)
    record.set(checklist=calling.checklist(seen[0]), checklist_in_brief=calling.in_brief(seen[0]))
    if actual and not actual.passes:
        record.close("inconclusive", *unexplained(actual, inquiry))
    else:
        record.set(reach=verdicts.reach(seen, looks))
        record.close("agree", verdicts.agree([seen[0].trial.engine]))


def _search(bad: Reproduction, record: Record) -> Iterator[Fault]:
    if bad.observation.symptom or bad.observation.outcome.failed:
        export.compare_expected(bad)

    # Still 1: what the symptom depends on. Tactics, shapes, data, and how the file is saved.
    if builds := tactic.follows_the_cache(bad):
        yield from tactic.name_tactic(builds)
        return
    bad, passing = shapes.smallest_failing_shape(bad)
    tried_random, on_random = on_random_data(bad)
    record.depends_on(by_shape := shapes.dependence_on_shape(bad, passing))
    if bad.invalid:
        yield replace(bad.invalid, shapes=by_shape)
        return
    base = compare_with_copy(bad.trial, bad.observation)
    in_file = file_fault(bad.trial, bad.observation, base.cured_by)
    in_file = replace(in_file, shapes=by_shape, rate=bad.rate)
    yield from [in_file] * base.in_file
    if base.trial is None:
        return

    inside = _looking_inside(record)
    about = Circumstances(study_good_model(base.trial, bad.model.problem), inside)
    if not base.in_file:  # Or else all that was learnt is about the file's own fault.
        unsteady = bad.rate is not None and bad.rate.wrong == bad.rate.trials
        rate = None if unsteady else bad.rate
        about = Circumstances(about.good, inside, rate, by_shape, on_random, tried_random, unsteady)
    needs = () if base.in_file else in_file.cured_by
    find_wrong = functools.partial(find_wrong_values, first=leads_in_piece(base.trial, base.piece))
    find = find_refusals if base.observation.outcome.failed else find_wrong
    try:  # 2. Locate, 3. reduce, 4. prove and 5. classify, for one fault after another.
        yield from (replace(f, cured_by=needs) for f in find(base.trial, base.observation, about))
    except (InconclusiveError, UnfitError):
        yield from [in_file] * bool(needs and not record.faults)
        raise


def _beneath_rounding(
    seen: list[Reproduction], looks: list[CloserLook], record: Record
) -> Iterator[Fault]:
    """No output is wrong by itself. A wrong stretch or the user's criterion can start a search."""
    for look in looks:
        found = False
        if suspect := look.suspect():
            trial, observation = suspect
            trial.listener.compared(observation.comparisons)
            about = Circumstances(GoodModel(), _looking_inside(record))
            try:
                for fault in find_wrong_values(*suspect, about, leads_in(trial, look.stretches)):
                    found = True
                    yield fault
            except NoNodeError:
                # A healthy output of few numbers can just miss the strict threshold.
                clear = observation.severity[1] >= CLEAR_EXCESS
                if found:
                    raise
                if clear and look.seen.acceptable is None:
                    tell_of(look)
                    raise
                trial.listener.compared(worst_outputs(seen))
        if found:
            return
        tell_of(look)
        if look.seen.acceptable is False:
            yield agreement.beyond_tolerance(look)
            return
    yield from agreement.faults_despite(seen)


def _looking_inside(record: Record) -> Callable[[Fault], Fault | None]:
    return functools.partial(look_inside, diagnose=functools.partial(_aside, record))


def _aside(record: Record, problem: Problem, context: Context) -> list[Fault]:
    """A diagnosis of part of a model, which adds nothing to the main one's record."""
    diagnose(problem, context.for_graph(problem.graph, own := Record(record.budget)), own)
    return own.faults
