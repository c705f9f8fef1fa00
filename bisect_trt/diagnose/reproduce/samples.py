"""Runs the user's samples, and then the bounds of their profiles, until one is bad."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from bisect_trt.core.experiment import Shape, Status
from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.reproduce import invented, reference_limits
from bisect_trt.diagnose.reproduce.observe import ModelRun, observe
from bisect_trt.diagnose.reproduce.shapes import warn_if_rows_mix
from bisect_trt.diagnose.reproduce.whole_model import (
    Feeds,
    Setup,
    WholeModel,
    corner,
    same_feeds,
    shapes_of,
)
from bisect_trt.engines.feeds import in_engine_types
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import Comparison
from bisect_trt.trial import Repeats
from bisect_trt.trial.spans import is_dynamic


def reproduce(model: WholeModel) -> list[ModelRun]:
    """What the engine gave on each input that was run."""
    model.listener.step("reproduce")
    model = invented.keeping_ties(model)
    problem, listener, repeats = model.problem, model.listener, Repeats()
    runs: list[ModelRun] = []
    for setup in setups(model):
        if setup.origin and any(earlier.bad for earlier in runs):
            break
        last = observe(model, setup, repeats, first=not runs)
        runs.append(last)
        outcome, repeats = last.observation.outcome, last.trial.repeats
        if outcome.failed and (other := invented.without_profile(model, setup, outcome)):
            return reproduce(other)
        bad = next((each for each in runs if each.bad), None)
        listener.compared(bad.observation.comparisons if bad else worst_outputs(runs))
        if outcome.failed or (outcome.status is Status.BUILT and not problem.profiles):
            break
        if bad and (setup.origin or setup.sample is problem.samples[-1]):
            break  # Before the reference is asked about the next shape.
    if problem.covering:
        listener.note(notes.ONE_ENGINE)
    _note_wrong_samples(model, runs)
    _check_types(runs)
    if not any(each.bad for each in runs):
        warn_if_rows_mix([each for each in runs if each.observation.comparisons])
    return [dataclasses.replace(each, trial=each.trial.repeating(repeats)) for each in runs]


def worst_outputs(runs: Sequence[ModelRun]) -> dict[str, Comparison]:
    """Each output on the input where it fared worst."""
    found: dict[str, list[Comparison]] = {}
    for each in runs:
        for name, comparison in each.observation.comparisons.items():
            found.setdefault(name, []).append(comparison)
    return {n: max(found[n], key=lambda c: (c.wrong, not c.right, c.error)) for n in found}


def _note_wrong_samples(model: WholeModel, runs: list[ModelRun]) -> None:
    """Says which of the user's samples are wrong, unless no engine was built at all."""
    own, count = [each for each in runs if each.setup.origin is None], len(model.problem.samples)
    first = runs[0].observation.outcome
    if count == 1 or (first.failed and first.stage in ("parse", "build")):
        return
    if wrong := [each.setup.sample for each in own if each.bad]:
        model.listener.note(notes.wrong_samples(wrong, len(own), count - len(own)))


def _check_types(runs: list[ModelRun]) -> None:
    """Refuses a sample of the user's that the engine cannot take, and notes any conversion."""
    for each in (each for each in runs if each.setup.origin is None):
        feeds = each.setup.sample.feeds
        for name, value in in_engine_types(feeds, each.observation.outcome.types).items():
            if value.dtype != feeds[name].dtype:
                each.trial.listener.note(notes.converted(name, feeds[name].dtype, value.dtype))


def setups(model: WholeModel) -> Iterator[Setup]:
    """The user's samples, and then inputs that we make at the bounds of each profile.

    One of ours is kept only if the reference can run it, or if the user's shapes are why it cannot.
    """
    tried: list[object] = []

    def is_new(number: int, feeds: Feeds, *, distinct: bool) -> bool:
        profile = model.problem.profiles[number] if model.problem.profiles else {}
        values = [feeds[name].tolist() for name in profile if profile[name].values]
        key = (number, shapes_of(feeds), values, distinct)
        tried.append(key)
        return tried.count(key) == 1

    any_to_run, dropped = False, []
    for sample in model.problem.samples:
        if (number := model.profile_holding(sample.feeds)) is None:
            model.listener.note(notes.outside_profile(sample))
        else:
            any_to_run |= is_new(number, sample.feeds, distinct=False)
            yield Setup(sample, number)

    for setup in _at_bounds(model):
        feeds = setup.sample.feeds
        if not (setup.specialized or is_new(setup.profile, feeds, distinct=setup.distinct)):
            continue
        refusal = model.refusal(feeds)
        if refusal and not reference_limits.fails_by_users_shapes(model, feeds, refusal):
            dropped.append((setup.sample, refusal))
            model.listener.note(notes.dropped(setup.sample, refusal))
        elif any_to_run and not refusal and (why := model.unfair(feeds)):
            model.listener.note(notes.unfair(setup.sample, why))
        else:
            any_to_run = True
            yield setup
    if not any_to_run:
        raise stops.no_input_in_profile(*dropped[-1])


def _at_bounds(model: WholeModel) -> Iterator[Setup]:
    origin = model.origin
    for number, profile in enumerate(model.problem.profiles):
        for distinct, bound in itertools.product((False, True), range(3)):
            shapes = corner(profile, bound)
            has_rows = _rows_can_differ(model, shapes)
            if distinct and not has_rows:
                continue
            for feeds in model.near_bound(profile, bound, distinct=distinct):
                if moved := any(feeds[name].shape != shapes[name] for name in shapes):
                    model.listener.note(notes.bound_moved(model.ties))
                label = notes.at_bound(
                    origin, bound, moved=moved, distinct=distinct if has_rows else None
                )
                yield Setup(Sample(label, feeds, random=origin.random), number, origin, distinct)
        if model.context.engine.specializes and is_dynamic(profile):
            feeds = model.near_bound(profile, 1, distinct=True)[0]
            sample = Sample(notes.specialised(origin), feeds, random=origin.random)
            yield Setup(sample, number, origin, distinct=True, specialized=True)


def _rows_can_differ(model: WholeModel, shapes: Mapping[str, Shape]) -> bool:
    sample = model.origin.feeds
    return not same_feeds(
        model.stretched(sample, shapes), model.stretched(sample, shapes, distinct=True)
    )
