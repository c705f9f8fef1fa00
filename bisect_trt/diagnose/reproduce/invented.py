"""Fits inputs and profiles of our own making to the model, so that none of them convicts it."""

from __future__ import annotations

import dataclasses

from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.reproduce import gaps
from bisect_trt.diagnose.reproduce.whole_model import Setup, WholeModel
from bisect_trt.experiment import Outcome


def keeping_ties(model: WholeModel) -> WholeModel:
    """With a random sample and a covering profile that the model can take."""
    if model.problem.covering:
        model = model.but(profiles=tuple(map(model.consistent, model.problem.profiles)))
    sample = model.origin
    if not (sample.random and (refusal := model.refusal(sample.feeds))):
        return model
    if (feeds := model.runnable_random()) is not None:
        model.listener.note(notes.random_resized(model.ties))
        return model.but(samples=[dataclasses.replace(sample, feeds=feeds)])
    if not gaps.convicts(model, sample.feeds, refusal):
        raise stops.no_random_input(sample, refusal)
    return model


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
        if gaps.may_break_a_tie(model, sample.feeds, sample.feeds):
            raise stops.fails_on_our_input(sample, trial.graph.inputs, failure)
    profiles = tuple(map(model.consistent, problem.profiles))
    if profiles == problem.profiles:
        return None
    if not trial.attempt(profiles=profiles).failed:
        raise stops.profile_breaks_tie(model.ties, profiles, failure)
    model.listener.warn(notes.profile_breaks_tie(model.ties))
    return model.but(profiles=profiles)
