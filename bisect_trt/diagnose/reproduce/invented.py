"""Fits inputs and profiles of our own making to the model, so that none of them convicts it."""

from __future__ import annotations

import dataclasses
import itertools

from bisect_trt.core.experiment import Outcome
from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.reproduce import reference_limits
from bisect_trt.diagnose.reproduce.whole_model import Feeds, Setup, WholeModel
from bisect_trt.inputs.generate import other_random_values
from bisect_trt.inputs.indices import without_repeats


def keeping_ties(model: WholeModel) -> WholeModel:
    """The model, with any sample or profile of our making resized so that it can take them."""
    if model.problem.covering:
        model = model.but(profiles=tuple(map(model.consistent, model.problem.profiles)))
    if not model.origin.random:
        return model
    if model.refusal(model.origin.feeds) and (feeds := model.runnable_random()) is not None:
        model.listener.note(notes.random_resized(model.ties))
        model = model.but(samples=[dataclasses.replace(model.origin, feeds=feeds)])
    model = _with_fair_values(model)
    sample = model.origin
    refusal = model.refusal(sample.feeds)
    if refusal and not reference_limits.fails_by_users_shapes(model, sample.feeds, refusal):
        raise stops.no_random_input(sample, refusal)
    return model


def _with_fair_values(model: WholeModel) -> WholeModel:
    """The first random values on which all is defined, or else the best that there are."""

    def flaws(feeds: Feeds) -> tuple[bool, bool, bool]:
        has_nan = any(fact.nans for fact in model.expected(feeds).facts.values())
        return bool(model.refusal(feeds)), bool(model.unfair(feeds)), has_nan

    best = given = model.origin.feeds
    least, distinct = flaws(given), without_repeats(model.context.graph, given)
    for feeds in itertools.chain([distinct], other_random_values(distinct)):
        if not any(least):
            break
        if (found := flaws(feeds)) < least:
            best, least = feeds, found
    if best is given:
        return model
    model.listener.note(notes.RANDOM_VALUES_CHANGED)
    return model.but(samples=[dataclasses.replace(model.origin, feeds=best)])


def without_profile(model: WholeModel, setup: Setup, failure: Outcome) -> WholeModel | None:
    """After a failure: the model without a profile that may be its cause, if there is one."""
    problem, sample = model.problem, setup.sample
    trial = model.trial(sample.feeds, setup.profile)
    # Behind a node that the reference lacks, nothing says that an input of ours is valid.
    ours = (sample.random or sample not in problem.samples) and failure.stage != "parse"
    unchecked = ours and bool(trial.expected.survey.gaps)
    if problem.covering:
        if not trial.attempt(profiles=()).failed:
            model.listener.warn(notes.covering_profile_fails(failure))
        elif failure.stage == "parse" or (sample not in problem.samples and not unchecked):
            return None
        model.listener.note(notes.ENGINE_FOR_EACH_SHAPE)
        return model.but(profiles=(), covering=False)

    if unchecked and len(model.ties.groups) > 1:
        if reference_limits.may_break_a_tie(model, sample.feeds, sample.feeds):
            raise stops.fails_on_our_input(sample, trial.graph.inputs, failure)
    profiles = tuple(map(model.consistent, problem.profiles))
    if profiles == problem.profiles:
        return None
    if not trial.attempt(profiles=profiles).failed:
        raise stops.profile_breaks_tie(model.ties, profiles, failure)
    model.listener.warn(notes.profile_breaks_tie(model.ties))
    return model.but(profiles=profiles)
