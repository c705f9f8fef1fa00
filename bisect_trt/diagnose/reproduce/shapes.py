"""Whether a fault depends on the shape that is run, or on the profile that is built."""

from __future__ import annotations

import dataclasses

import numpy as np

from bisect_trt.diagnose.explain.describe import listing, show_shapes, wrong_mask
from bisect_trt.diagnose.locate.races import races
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce import gaps
from bisect_trt.diagnose.reproduce.boundary import Shapes, boundary
from bisect_trt.diagnose.reproduce.observe import Reproduction, Setup, is_race, observe
from bisect_trt.diagnose.reproduce.whole_model import (
    Feeds,
    WholeModel,
    at_shapes,
    corner,
    shapes_of,
)
from bisect_trt.experiment import Profile, Span
from bisect_trt.findings import ShapeResult
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import dimensions
from bisect_trt.numerics.compare import State, compare
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial.spans import is_dynamic

_WIDE_BATCH = 32


def smallest_failing_shape(
    model: WholeModel, bad: Reproduction, record: Record
) -> tuple[Reproduction, Shapes | None]:
    """Also returns the largest shapes below it that are right, if any are."""
    if not _can_vary(model, bad):
        return bad, None
    record.step("shapes")
    profile = model.problem.profiles[bad.setup.profile]
    origin = bad.setup.origin or bad.setup.sample
    held = {name: bad.setup.sample.feeds[name] for name in profile if profile[name].values}
    found = {repr(_within(profile, bad)): bad}

    def setup_at(shapes: Shapes) -> Setup:
        feeds = model.near({**origin.feeds, **held}, shapes, profile, bad.setup.distinct)[0]
        sample = dataclasses.replace(bad.setup.sample, feeds=feeds, expected={})
        return dataclasses.replace(bad.setup, sample=sample)

    def taken(shapes: Shapes) -> Shapes:
        feeds = setup_at(shapes).sample.feeds
        return {name: feeds[name].shape for name in profile}

    def observed(shapes: Shapes) -> Reproduction:
        if repr(shapes) not in found:
            found[repr(shapes)] = observe(model, setup_at(shapes), record)
        return found[repr(shapes)]

    def is_bad(shapes: Shapes) -> bool | None:
        if repr(shapes) in found:
            return found[repr(shapes)].bad
        feeds = setup_at(shapes).sample.feeds
        refusal = model.refusal(feeds)
        if refusal and not (bad.model_fault and gaps.convicts(model, feeds, refusal)):
            return None
        seen = observed(shapes)
        ours = model.problem.covering and seen.observation.outcome.failed
        return None if ours and not bad.observation.outcome.failed else seen.bad

    def is_wrong(shapes: Shapes) -> bool | None:
        # Runs that differ say so sooner than the reference does.
        feeds = at_shapes({**origin.feeds, **held}, shapes, bad.setup.distinct)
        return (is_race(bad) and races(model.trial(feeds, bad.setup.profile))) or is_bad(shapes)

    lowest = taken(corner(profile, 0))
    if at_lowest := is_wrong(lowest):
        return (observed(lowest) if is_bad(lowest) else bad), None
    passing, failing = boundary(lowest, _within(profile, bad), is_wrong)
    if not is_bad(failing):
        return bad, None
    return observed(failing), None if at_lowest is None and passing == lowest else taken(passing)


def dependence_on_shape(
    model: WholeModel, bad: Reproduction, passing: Shapes | None
) -> ShapeResult | None:
    if not _can_vary(model, bad):
        return None
    profile = model.problem.profiles[bad.setup.profile]
    failing = _within(profile, bad)
    matters = None if bad.model_fault or is_race(bad) else _profile_matters(model, bad, profile)
    if passing is None and not matters:
        return None
    rows = () if is_race(bad) else _wrong_rows(bad)
    summary = _summary(passing, failing, matters, is_dynamic(profile), rows, bad)
    return ShapeResult(summary, dict(failing), dict(passing) if passing else None, matters, rows)


def warn_if_rows_mix(model: WholeModel, seen: list[Reproduction], record: Record) -> None:
    """The first row is the same with copies and with distinct rows, so its result should be too."""
    for mixed in (o for o in seen if o.setup.distinct):
        shapes = shapes_of(mixed.setup.sample.feeds)
        plain = [
            o for o in seen if not o.setup.distinct and shapes_of(o.setup.sample.feeds) == shapes
        ]
        batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
        for name, value in (
            mixed.trial.expected.values(model.context.graph.outputs).items() if plain else ()
        ):
            other = plain[0].trial.expected.values([name]).get(name, value)
            rowwise = value.shape == other.shape and value.shape[:1] == (batch,)
            if rowwise and compare(other[:1], value[:1], bits=10).wrong:
                record.warn(
                    f"The rows of a batch influence each other in {name}, in the reference too. "
                    "If they should not, look for a reduction or a reshape across the batch."
                )
                return


def other_profile(graph: Graph, profile: Profile, feeds: Feeds) -> Profile:
    """For the same input: a wide profile in place of a fixed one, and otherwise no spans."""
    other = {}
    for name in () if is_dynamic(profile) else profile:
        dims, shape = dimensions(graph.inputs[name].type), feeds[name].shape
        if dims and isinstance(dims[0], str):
            wide = (max(_WIDE_BATCH, 2 * shape[0]), *shape[1:])
            other[name] = Span(((1, *shape[1:]), wide, wide))
    return other


def _can_vary(model: WholeModel, bad: Reproduction) -> bool:
    """A fault that comes and goes would put the boundary anywhere, unless runs are compared."""
    seldom = bad.rate and bad.rate.wrong < bad.rate.trials and not is_race(bad)
    return bool(model.problem.profiles) and not seldom


def _within(profile: Profile, reproduction: Reproduction) -> Shapes:
    return {name: reproduction.setup.sample.feeds[name].shape for name in profile}


def _profile_matters(model: WholeModel, bad: Reproduction, profile: Profile) -> bool | None:
    other = other_profile(model.context.graph, profile, bad.setup.sample.feeds)
    if not other and not is_dynamic(profile):
        return None
    observation = bad.trial.observe(profiles=(other,), profile=0)
    if bad.observation.outcome.failed:
        return not observation.outcome.failed
    match = observation.match(bad.observation.symptom)
    return None if match is Match.BROKEN else match is Match.GONE


def _wrong_rows(bad: Reproduction) -> tuple[int, ...]:
    batch = next((v.shape[:1] for v in bad.setup.sample.feeds.values() if v.ndim > 1), ())
    rows: set[int] = set()
    for wrong in bad.observation.symptom.wrong.values():
        if (
            batch
            and wrong.expected.shape[:1] == batch
            and wrong.comparison.state is not State.SHAPE
        ):
            rows.update(np.flatnonzero(wrong_mask(wrong).reshape(*batch, -1).any(axis=1)).tolist())
    return tuple(sorted(rows))


def _summary(
    passing: Shapes | None,
    failing: Shapes,
    profile_matters: bool | None,
    dynamic: bool,
    rows: tuple[int, ...],
    bad: Reproduction,
) -> str:
    sentences = []
    if passing is not None:
        moved = {
            (axis, low, high)
            for name in failing
            for axis, (low, high) in enumerate(zip(passing[name], failing[name], strict=True))
            if low != high
        }
        if len(moved) == 1 and min(moved)[0] == 0:
            sentences.append("Right up to batch {1}, wrong from {2}.".format(*min(moved)))
        else:
            sentences.append(
                f"Right up to {show_shapes(passing)}, wrong from {show_shapes(failing)}."
            )
    if profile_matters:
        other = "fixed at that shape" if dynamic else "with a range of batch sizes"
        sentences.append(f"The profile decides: built {other}, {show_shapes(failing)} is right.")
    elif profile_matters is not None:
        sentences.append("The run-time shape decides, not the profile.")
    if rows:
        batch = next(len(value) for value in bad.setup.sample.feeds.values() if value.ndim > 1)
        everything = len(rows) == batch
        sentences.append(
            "Every row is wrong." if everything else f"Wrong rows: {listing(map(str, rows), 9)}."
        )
    if bad.setup.distinct and not (bad.setup.specialized or is_race(bad)):
        sentences.append("A batch of equal rows hides it.")
    return " ".join(sentences)
