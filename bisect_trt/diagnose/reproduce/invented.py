"""Inputs and profiles of our own making: fitting them to the model, and saying what they were."""

from __future__ import annotations

import dataclasses
import operator

import numpy as np

from bisect_trt.diagnose.explain.describe import listing, show_shapes
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce import gaps
from bisect_trt.diagnose.reproduce.whole_model import Feeds, WholeModel, corner, shapes_of
from bisect_trt.errors import InconclusiveError, first_line
from bisect_trt.experiment import Outcome
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.ties import Refusal

_ONE_ENGINE = "The samples differ in shape, so one engine was built for their whole range."


def settle(model: WholeModel, record: Record) -> None:
    """Makes the random sample and the covering profile keep the model's ties."""
    problem, sample = model.problem, model.origin
    if problem.covering:
        profiles = tuple(map(model.consistent, problem.profiles))
        model.amend(dataclasses.replace(problem, profiles=profiles))
        record.note(_ONE_ENGINE)
    if not (sample.random and (refusal := model.refusal(sample.feeds))):
        return
    feeds = model.runnable_random()
    if feeds is not None:
        model.amend(
            dataclasses.replace(problem, samples=[dataclasses.replace(sample, feeds=feeds)])
        )
        needs = f": it needs {model.ties}" * bool(model.ties.tied)
        record.note(f"The random input was given sizes that the model can take{needs}.")
    elif not gaps.convicts(model, sample.feeds, refusal):
        raise InconclusiveError(
            f"No random input could be made: the reference {why_not(sample.feeds, refusal)}.",
            "Give a real input with --input.",
        )


def leave_profile(
    model: WholeModel, sample: Sample, number: int, failure: Outcome, record: Record
) -> bool:
    """After a failure: goes on without a profile that may be its cause. True if there was one."""
    problem, said = model.problem, first_line(failure.message or failure.status.value)
    trial = model.trial(sample.feeds, number)
    # Behind a node that the reference lacks, nothing says that an input of ours is valid.
    ours = (sample.random or sample not in problem.samples) and failure.stage != "parse"
    unchecked = ours and bool(model.expected(sample.feeds).survey.gaps)
    if problem.covering:
        if not trial.attempt(profiles=()).failed:
            record.warn(f"The engine fails under our profile for the samples' whole range: {said}.")
        elif sample not in problem.samples and not unchecked:
            return False
        model.amend(dataclasses.replace(problem, profiles=(), covering=False))
        record.set(notes=tuple(note for note in record.findings().notes if note != _ONE_ENGINE))
        record.note("The samples differ in shape, and an engine was built for each shape.")
        return True

    if unchecked and len(model.ties.groups) > 1:
        if gaps.may_break_a_tie(model, sample.feeds, sample.feeds):
            raise InconclusiveError(
                f"The engine fails on {sample.label}, which we made up and the reference cannot "
                f"check, at {show_shapes(shapes_of(sample.feeds))}: {said}.",
                "Give a real input of such shapes with --input.",
            )
    profiles = tuple(map(model.consistent, problem.profiles))
    if profiles == problem.profiles:
        return False
    broken = f"The model needs {model.ties}, and a bound of the profile breaks this"
    if not trial.attempt(profiles=profiles).failed:
        flags = (
            f"--{name}-shapes {show_shapes(corner(new, bound)).replace(', ', ',')}"
            for new in profiles
            for bound, name in enumerate(("min", "opt", "max"))
        )
        raise InconclusiveError(
            f"{broken}, so the engine refuses it, which is no node's fault: {said}.",
            f"It takes {' '.join(flags)}",
        )
    record.warn(
        f"{broken}. The engine fails without that too, so the search kept to the model's needs."
    )
    model.amend(dataclasses.replace(problem, profiles=profiles))
    return True


def why_not(feeds: Feeds, refusal: Refusal) -> str:
    shapes = {name: shape for name, shape in shapes_of(feeds).items() if name in refusal.inputs}
    return f"cannot run {refusal.node} at {show_shapes(shapes)}: {first_line(refusal.reason)}"


def dropped(sample: Sample, refusal: Refusal) -> str:
    return f"{sample.label} was dropped, since the reference {why_not(sample.feeds, refusal)}."


def how_filled(model: WholeModel, feeds: Feeds) -> list[str]:
    """A long shape says little if the integers in it stayed small, so their ranges are told."""
    origin = model.origin.feeds
    grown = [
        name
        for name, value in feeds.items()
        if any(map(operator.gt, value.shape, origin[name].shape))
    ]
    plain = [name for name in grown if feeds[name].dtype.kind not in "iu"]
    parts = [
        f"{listing(names, 3)} {how}"
        for how, empty in (("repeated", False), ("filled by us", True))
        if (names := [name for name in plain if empty == (not origin[name].size)])
    ]
    for name, value in feeds.items():
        if value.dtype.kind in "iu" and value.size:
            low, high = int(value.min()), int(value.max())
            reach = f"{low} to {high}" if low < high else str(low)
            if name in model.counts and np.array_equal(value, model.counts[name].at(feeds)):
                parts.append(f"{name} counted, {reach}")
            elif name in grown:
                parts.append(f"{name} only repeated, {reach}")
            elif grown:
                parts.append(f"{name} left at {reach}")
    return parts
