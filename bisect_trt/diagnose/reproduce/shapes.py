"""Whether a fault depends on the shape that is run, or on the profile that is built."""

from __future__ import annotations

import numpy as np

from bisect_trt.core.experiment import Profile, Span
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.fault import ShapeDependence
from bisect_trt.diagnose.locate.races import races
from bisect_trt.diagnose.reproduce import reference_limits
from bisect_trt.diagnose.reproduce.boundary import Shapes, boundary
from bisect_trt.diagnose.reproduce.observe import ModelRun, observe
from bisect_trt.diagnose.reproduce.whole_model import (
    Feeds,
    Setup,
    corner,
    same_feeds,
    shapes_of,
)
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import dimensions
from bisect_trt.numerics.compare import State, compare
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial.spans import is_dynamic

_WIDE_BATCH = 32


def smallest_failing_shape(bad: ModelRun) -> tuple[ModelRun, Shapes | None]:
    """The run at the smallest shapes that are bad, and the largest right ones below, if any."""
    if not _can_vary(bad):
        return bad, None
    bad.model.listener.step("shapes")
    other = _AtOtherShapes(bad)
    lowest = other.really_fed(corner(other.profile, 0))
    wrong_at_lowest = other.is_wrong(lowest)
    if wrong_at_lowest:
        return (other.observed(lowest) if other.is_bad(lowest) else bad), None
    passing, failing = boundary(lowest, _within(other.profile, bad), other.is_wrong)
    if not other.is_bad(failing):
        return bad, None
    if wrong_at_lowest is None and passing == lowest:
        return other.observed(failing), None
    if _values_decide(other.observed(failing), other.setup(passing).sample.feeds):
        return bad, None
    return other.observed(failing), other.really_fed(passing)


class _AtOtherShapes:
    """Runs a bad input again at other shapes of its profile."""

    def __init__(self, bad: ModelRun) -> None:
        self._bad, self._model = bad, bad.model
        self.profile = profile = bad.model.problem.profiles[bad.setup.profile]
        origin = bad.setup.origin or bad.setup.sample
        held = {name: bad.setup.sample.feeds[name] for name in profile if profile[name].values}
        self._feeds = {**origin.feeds, **held}
        self._seen = {repr(_within(profile, bad)): bad}

    def setup(self, shapes: Shapes) -> Setup:
        setup = self._bad.setup
        feeds = self._model.near(self._feeds, shapes, self.profile, distinct=setup.distinct)[0]
        return setup.on(feeds)

    def really_fed(self, shapes: Shapes) -> Shapes:
        """The nearest shapes that the model can take."""
        feeds = self.setup(shapes).sample.feeds
        return {name: feeds[name].shape for name in self.profile}

    def observed(self, shapes: Shapes) -> ModelRun:
        key = repr(shapes)
        if key not in self._seen:
            self._seen[key] = observe(self._model, self.setup(shapes), self._bad.trial.repeats)
        return self._seen[key]

    def is_bad(self, shapes: Shapes) -> bool | None:
        """None if these shapes show nothing either way."""
        bad, model = self._bad, self._model
        if repr(shapes) in self._seen:
            return self._seen[repr(shapes)].bad
        feeds = self.setup(shapes).sample.feeds
        refusal = model.refusal(feeds)
        if refusal and not (
            bad.invalid and reference_limits.fails_by_users_shapes(model, feeds, refusal)
        ):
            return None
        run = self.observed(shapes)
        fails_in_our_profile = model.problem.covering and run.observation.outcome.failed
        if run.void or (fails_in_our_profile and not bad.observation.outcome.failed):
            return None
        return run.bad

    def is_wrong(self, shapes: Shapes) -> bool | None:
        """As `is_bad`, but runs that differ settle it without waiting for the reference."""
        bad = self._bad
        feeds = self._model.stretched(self._feeds, shapes, distinct=bad.setup.distinct)
        if bad.is_race:
            trial = self._model.trial(feeds, bad.setup.profile)
            if races(trial.repeating(bad.trial.repeats)):
                return True
        return self.is_bad(shapes)


def _values_decide(bad: ModelRun, right: Feeds) -> bool:
    """Cropping a sample also drops values. So the right input is stretched to the wrong shapes."""
    model, setup = bad.model, bad.setup
    if bad.is_race or bad.invalid or bad.observation.outcome.failed:
        return False
    for distinct in (False, True):
        feeds = model.filled(right, shapes_of(setup.sample.feeds), distinct=distinct)
        if same_feeds(feeds, setup.sample.feeds) or model.refusal(feeds) or model.unfair(feeds):
            return False
        if observe(model, setup.on(feeds), bad.trial.repeats).bad:
            return False
    return True


def dependence_on_shape(bad: ModelRun, passing: Shapes | None) -> ShapeDependence | None:
    if not _can_vary(bad):
        return None
    setup, profile = bad.setup, bad.model.problem.profiles[bad.setup.profile]
    matters = None if bad.invalid or bad.is_race else _profile_matters(bad, profile)
    if passing is None and not matters:
        return None
    batch = next((len(value) for value in setup.sample.feeds.values() if value.ndim > 1), 0)
    if passing and all(passing[n][:1] == setup.sample.feeds[n].shape[:1] for n in passing):
        batch = 0  # The first axis is not the one that matters, and may be no batch.
    rows, failing = () if bad.is_race else _wrong_rows(bad, batch), _within(profile, bad)
    distinct = setup.distinct and not (setup.specialized or bad.is_race)
    dynamic, inputs = is_dynamic(profile), bad.trial.graph.inputs
    return ShapeDependence(failing, passing, matters, dynamic, rows, batch, distinct, inputs)


def warn_if_rows_mix(runs: list[ModelRun]) -> None:
    """The first row is the same with copies and with distinct rows, so its result should be too."""
    for mixed in (o for o in runs if o.setup.distinct):
        shapes = shapes_of(mixed.setup.sample.feeds)
        plain = [
            o for o in runs if not o.setup.distinct and shapes_of(o.setup.sample.feeds) == shapes
        ]
        batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
        trial, feeds = mixed.trial, mixed.setup.sample.feeds
        firsts = {name: np.atleast_1d(value)[:1] for name, value in feeds.items()}
        copies = plain[0].setup.sample.feeds if plain else feeds
        if not same_feeds(firsts, {name: np.atleast_1d(v)[:1] for name, v in copies.items()}):
            continue  # The rows lie along another axis.
        for name, value in trial.expected.values(trial.graph.outputs if plain else ()).items():
            other = plain[0].trial.expected.values([name]).get(name, value)
            rowwise = value.shape == other.shape and value.shape[:1] == (batch,)
            if rowwise and compare(other[:1], value[:1], bits=10).wrong:
                trial.listener.warn(notes.rows_mix(name))
                return


def other_profile(graph: Graph, profile: Profile, feeds: Feeds) -> Profile:
    """For the same input: a wide profile in place of a fixed one, and otherwise no spans."""
    if is_dynamic(profile):
        return {}
    other = {}
    for name in profile:
        dims, shape = dimensions(graph.inputs[name].type), feeds[name].shape
        if dims and isinstance(dims[0], str):
            wide = (max(_WIDE_BATCH, 2 * shape[0]), *shape[1:])
            other[name] = Span(((1, *shape[1:]), wide, wide))
    return other


def _can_vary(bad: ModelRun) -> bool:
    """A fault that comes and goes would put the boundary anywhere, unless runs are compared."""
    seldom = bad.rate and bad.rate.wrong < bad.rate.trials and not bad.is_race
    return bool(bad.model.problem.profiles) and not seldom


def _within(profile: Profile, run: ModelRun) -> Shapes:
    return {name: run.setup.sample.feeds[name].shape for name in profile}


def _profile_matters(bad: ModelRun, profile: Profile) -> bool | None:
    other = other_profile(bad.trial.graph, profile, bad.setup.sample.feeds)
    if not other and not is_dynamic(profile):
        return None
    observation = bad.trial.observe(profiles=(other,), profile=0)
    if bad.observation.outcome.failed:
        return not observation.outcome.failed
    match = observation.match(bad.observation.symptom)
    return None if match is Match.BROKEN else match is Match.GONE


def _wrong_rows(bad: ModelRun, batch: int) -> tuple[int, ...]:
    if not batch:
        return ()
    rows: set[int] = set()
    for wrong in bad.observation.symptom.wrong.values():
        if wrong.expected.shape[:1] == (batch,) and wrong.comparison.state is not State.SHAPE:
            rows.update(np.flatnonzero(wrong.mask.reshape(batch, -1).any(axis=1)).tolist())
    return tuple(sorted(rows))
