"""From a check that has failed to the faults behind it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.classify import tactic
from bisect_trt.diagnose.classify.saved_file import compare_with_copy, file_fault
from bisect_trt.diagnose.classify.tolerance import beyond_tolerance
from bisect_trt.diagnose.classify.wrong_alone import cut_out
from bisect_trt.diagnose.divergence import find_wrong_values
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.explain.stops import NoNodeError
from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.locate.good_model import GoodModel, study_good_model
from bisect_trt.diagnose.locate.lead import leads_in, leads_in_piece
from bisect_trt.diagnose.refusals import find_refusals
from bisect_trt.diagnose.reproduce import shapes
from bisect_trt.diagnose.reproduce.closer_look import CloserLook, look_closer
from bisect_trt.diagnose.reproduce.data import on_random_data
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.errors import InconclusiveError, UnfitError

_MOST_CUT_OUT = 3  # Each is a few builds, and more are mostly the same fault again.

LookInside = Callable[[Fault], Fault | None]


def faults_behind(results: Sequence[CheckResult], inside: LookInside) -> Iterator[Fault]:
    """Searches from one symptom: wrong outputs, else a missed criterion, else a wrong stretch."""
    failed = [result for result in results if result.shows_symptom]
    bad = [result.run for result in failed if result.run and result.run.bad]
    wrong = [run for run in bad if not run.only_misses_criterion]
    looks = [result.look for result in failed if result.look]
    if wrong:
        yield from _behind_outputs(wrong[0], inside)
    elif bad:
        yield from _behind_criterion(bad[0], inside)
    elif looks:
        yield from _behind_stretches(looks[0], inside)


def _behind_outputs(bad: ModelRun, inside: LookInside) -> Iterator[Fault]:
    # First what the symptom depends on: tactics, shapes, data, and how the file is saved.
    if builds := tactic.follows_the_cache(bad):
        yield from tactic.name_tactic(builds)
        return
    bad, passing = shapes.smallest_failing_shape(bad)
    tried_random, on_random = on_random_data(bad)
    by_shape = shapes.dependence_on_shape(bad, passing)
    bad.trial.listener.depends_on(by_shape)
    if bad.invalid:
        yield replace(bad.invalid, shapes=by_shape)
        return
    base = compare_with_copy(bad.trial, bad.observation)
    of_the_file = file_fault(bad.trial, bad.observation, base.cured_by)
    of_the_file = replace(of_the_file, shapes=by_shape, rate=bad.rate)
    if base.in_file:
        yield of_the_file
    if base.trial is None:
        return

    good = study_good_model(base.trial, bad.model.problem)
    if base.in_file:  # The shapes, data and rate above describe the file's fault, not the next.
        about = Circumstances(good, inside)
    else:
        unsteady = bad.rate is not None and bad.rate.wrong == bad.rate.trials
        rate = None if unsteady else bad.rate
        about = Circumstances(good, inside, rate, by_shape, on_random, tried_random, unsteady)
    about = replace(about, to_cure=bad.model.problem.to_cure)
    if base.observation.outcome.failed:
        search: Callable[..., Iterator[Fault]] = find_refusals
    else:
        search = functools.partial(find_wrong_values, first=leads_in_piece(base.trial, base.piece))

    needs, found = () if base.in_file else of_the_file.cured_by, False
    try:
        for fault in search(base.trial, base.observation, about):
            found = not fault.withdrawn or found
            yield replace(fault, cured_by=needs)
    except (InconclusiveError, UnfitError):
        if needs and not found:
            yield of_the_file
        raise


def _behind_criterion(run: ModelRun, inside: LookInside) -> Iterator[Fault]:
    """The outputs miss the user's criterion. If no node is shown wrong, that is the finding."""
    judge = run.model.problem.judge
    assert judge is not None
    look, found = CloserLook(run, None, run.trial.expected.rounding_misses(judge)), False
    try:
        look = replace(look_closer(run), by_rounding=look.by_rounding)
        for fault in _behind_stretches(look, inside):
            found = True
            yield fault
    except InconclusiveError:
        if not found:
            yield beyond_tolerance(look)
        raise
    if not found:
        yield beyond_tolerance(look)


def _behind_stretches(look: CloserLook, inside: LookInside) -> Iterator[Fault]:
    """No output is wrong by itself. Held more strictly, they may still prove a node wrong."""
    named: set[int] = set()
    if suspect := look.suspect():
        trial, observation = suspect
        trial.listener.compared(observation.comparisons)
        leads = leads_in(trial, look.stretches)
        about, proven = Circumstances(GoodModel(), inside), False
        try:
            for fault in find_wrong_values(*suspect, about, leads):
                named |= fault.nodes
                proven = proven or fault.proven
                yield fault
        except NoNodeError:
            if proven:
                raise
            trial.listener.compared(look.run.observation.comparisons)
    if (stretches := look.stretches) and not named:
        yield from cut_out(stretches, stretches.wrong[:_MOST_CUT_OUT])
        if rest := stretches.wrong[_MOST_CUT_OUT:]:
            look.run.trial.listener.warn(notes.more_wrong_stretches(rest))
