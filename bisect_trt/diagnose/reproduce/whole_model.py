"""Sets the whole model up as a trial, at any shapes that it can take."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bisect_trt.core.experiment import Experiment, Form, Profile, Shape, Span
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.reproduce import undefined
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.graph.types import fixed_shape, infer_types
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.conform import Slot
from bisect_trt.inputs.generate import stretch, with_distinct_rows, with_rows_apart
from bisect_trt.inputs.indices import without_repeats
from bisect_trt.inputs.interface import interface_of
from bisect_trt.inputs.positions import Count, find_counts
from bisect_trt.inputs.ties import ReferenceFailure, Shapes, Ties, learn_ties, size_groups, within
from bisect_trt.numerics.evaluation import Fact
from bisect_trt.trial import Context, Observation, Trial
from bisect_trt.trial.expected import Expected
from bisect_trt.trial.spans import Spans

Feeds = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """One sample, and the profile that it runs under."""

    sample: Sample
    profile: int = 0
    origin: Sample | None = None  # The user's sample that this one was made from.
    distinct: bool = False  # Its batch was filled with distinct rows, not with copies.
    specialized: bool = False

    def on(self, feeds: Feeds) -> Setup:
        sample = dataclasses.replace(self.sample, feeds=feeds, expected={}, inner={})
        return dataclasses.replace(self, sample=sample)


class WholeModel:
    """Makes a problem's trials. Equal inputs share their expected values."""

    def __init__(
        self, context: Context, problem: Problem, earlier: WholeModel | None = None
    ) -> None:
        self.context, self.problem, self.listener = context, problem, context.listener
        self._earlier = earlier
        same = earlier and earlier.problem.samples is problem.samples
        # The latest for each set of shapes.
        self._known: dict[str, tuple[Feeds, Expected]] = earlier._known if earlier and same else {}

    def but(self, **changes: Any) -> WholeModel:
        return WholeModel(self.context, dataclasses.replace(self.problem, **changes), self)

    def trial(self, feeds: Feeds, profile: int = 0) -> Trial:
        experiment = self._experiment(feeds, profile)
        known, expected = self._known.get(_key(feeds), (None, None))
        if not (known and expected and same_feeds(known, feeds)):
            first_feeds, first = next(iter(self._known.values()), (feeds, None))
            smaller = size_of(first_feeds) <= size_of(feeds)
            lender = (first.lender or first) if first and smaller else None
            expected = Expected(self.context, experiment, lender)
        self._known[_key(feeds)] = (feeds, expected)
        return Trial(self.context, experiment, self._spans, expected=expected)

    def trial_of(self, setup: Setup) -> Trial:
        return self.trial(setup.sample.feeds, setup.profile).but(specialized=setup.specialized)

    def by_criterion(self, trial: Trial, observed: Observation) -> Criterion:
        if self.problem.judge is None or observed.outcome.failed:
            return Criterion.NOT_APPLIED
        return Criterion.MISSED if self.missed(trial, observed) else Criterion.MET

    def missed(self, trial: Trial, observed: Observation) -> list[str]:
        judge = self.problem.judge
        right = trial.expected.values(n for n in observed.comparisons if n in trial.graph.outputs)
        return [
            n for n, value in right.items() if judge and not judge(n, value, observed.tensors[n])
        ]

    @property
    def origin(self) -> Sample:
        """The sample to stretch: one with something in every input, if there is one."""
        samples = self.problem.samples
        return next((s for s in samples if all(v.size for v in s.feeds.values())), samples[0])

    def expected(self, feeds: Feeds) -> Expected:
        if not self._known:  # The first lends its envelope to the others.
            self.trial(self.problem.samples[0].feeds)
        return self.trial(feeds).expected

    def refusal(self, feeds: Feeds) -> ReferenceFailure | None:
        """Why the reference cannot run an input of our making, if it cannot."""
        return self._refusal(self.expected(feeds))

    def unfair(self, feeds: Feeds) -> str:
        """Why an input of our making is no fair test, if ONNX leaves a result on it undefined."""
        trial = self.trial(feeds)
        found = undefined.left_open(trial)
        if found and not self.origin.random:
            known = undefined.left_open(self.trial(self.origin.feeds))
            found = {index: why for index, why in found.items() if index not in known}
        for index, why in found.items():
            return f"{trial.graph.nodes[index].name} {why.value}"
        tensor = undefined.only_nan(trial)
        return f"{tensor} is all NaN" if tensor else ""

    def stretched(self, sample: Feeds, shapes: Shapes, *, distinct: bool = False) -> Feeds:
        """The sample resized with no check by the reference. `distinct` makes added rows differ."""
        feeds = at_shapes(sample, shapes)
        grown = [name for name in feeds if feeds[name].size > sample[name].size]
        slots = [slot for slot in self._slots if distinct and slot.name in grown]
        # Whole numbers may be flags, so they become fractions only if no input varies otherwise.
        for vary in (with_distinct_rows, with_rows_apart):
            varied = {s.name: vary(feeds[s.name], sample[s.name].shape, s) for s in slots}
            if not same_feeds(feeds, varied):
                feeds |= varied
                break
        return feeds | without_repeats(self.context.graph, {name: feeds[name] for name in grown})

    def filled(self, sample: Feeds, shapes: Shapes, *, distinct: bool = False) -> Feeds:
        """Positions go on counting if the reference takes that. Other values are repeated."""
        repeated = self.stretched(sample, shapes, distinct=distinct)
        counted = self._counted(repeated)
        return repeated if self.counts and self.refusal(counted) else counted

    def near(
        self, sample: Feeds, shapes: Shapes, profile: Profile, *, distinct: bool = False
    ) -> list[Feeds]:
        """The sample at these shapes or, if they break a tie, at the nearest in the profile."""
        feeds = self.filled(sample, shapes, distinct=distinct)
        if not self.refusal(feeds):
            return [feeds]
        now = shapes_of(feeds)
        low, high = ({**now, **corner(profile, bound)} for bound in (0, 2))
        nearest = self.ties.nearest(now, low, high)
        return [self.filled(sample, each, distinct=distinct) for each in nearest] or [feeds]

    def near_bound(self, profile: Profile, bound: int, *, distinct: bool = False) -> list[Feeds]:
        sample = with_values(self.origin.feeds, profile, bound)
        return self.near(sample, corner(profile, bound), profile, distinct=distinct)

    def runnable_random(self) -> Feeds | None:
        """The random sample, with the sizes that the user left open changed so that it runs."""
        problem, feeds = self.problem, self.origin.feeds
        now, profile = shapes_of(feeds), problem.profiles[0] if problem.profiles else {}
        low, high = (
            {n: (limit,) * len(now[n]) for n in now} | corner(profile, bound) | dict(problem.shapes)
            for bound, limit in ((0, 1), (2, sys.maxsize))
        )
        starts = filter(None, (now, self.ties.example))
        tries = (at_shapes(feeds, s) for at in starts for s in self.ties.nearest(at, low, high))
        return next((each for each in tries if not self.refusal(each)), None)

    def consistent(self, profile: Profile) -> Profile:
        """Takes every shape that the model can take under `profile`, and keeps the ties."""
        if not any(self._refusal(self._at_bound(profile, bound)[1]) for bound in range(3)):
            return profile
        own = shapes_of(self.origin.feeds)
        low, best, high = (self.ties.applied(own | corner(profile, bound)) for bound in range(3))
        return {
            name: Span((low[name], best[name], high[name]), span.values if span else None)
            for name in own
            if (span := profile.get(name)) or low[name] != high[name]
        }

    @functools.cached_property
    def ties(self) -> Ties:
        if self._earlier:
            return self._earlier.ties
        problem, feeds = self.problem, self.origin.feeds
        own = shapes_of(feeds)
        samples = [shapes_of(sample.feeds) for sample in problem.samples if not sample.random]
        samples = [s for s in samples if all(len(s[name]) == len(own[name]) for name in own)]
        corners = [corner(profile, bound) for profile in problem.profiles for bound in range(3)]
        groups = size_groups(self._slots, [own, *samples, *corners])

        def refusal(shapes: Shapes) -> ReferenceFailure | None:
            experiment = self._experiment(self._counted(at_shapes(feeds, shapes)), 0)
            return self._refusal(Expected(self.context, experiment))

        return learn_ties(groups, own, samples, refusal)

    @functools.cached_property
    def counts(self) -> Mapping[str, Count]:
        given = {n for profile in self.problem.profiles for n in profile if profile[n].values}
        slots = [slot for slot in self._slots if slot.name not in given]
        return find_counts(slots, [sample.feeds for sample in self.problem.samples])

    def profile_holding(self, feeds: Feeds) -> int | None:
        if not self.problem.profiles:
            return 0
        holding = (i for i, profile in enumerate(self.problem.profiles) if holds(profile, feeds))
        return min(holding, key=lambda i: i != self.problem.used_profile, default=None)

    @functools.cached_property
    def _slots(self) -> Sequence[Slot]:
        return interface_of(self.context.graph).inputs

    @functools.cached_property
    def _spans(self) -> Spans:
        return Spans(self.problem.profiles, self._facts_at)

    def _experiment(self, feeds: Feeds, profile: int) -> Experiment:
        graph, problem = self.context.graph, self.problem
        return Experiment(
            frozenset(range(len(graph.nodes))),
            graph.outputs,
            feeds,
            config=problem.config,
            profiles=problem.profiles,
            widened=problem.widened_nodes,
            build_only=problem.build_only,
            profile=profile,
            form=Form.FILE if graph.saved else Form.COPY,
        )

    def _refusal(self, expected: Expected) -> ReferenceFailure | None:
        """A node that the reference lacks on the user's sample too is no fault of this input."""
        graph, survey = self.context.graph, expected.survey
        for name, gap in survey.gaps.items():
            index = graph.index[name]
            if index in graph.ancestors(graph.outputs) and (
                gap.invalid or not (self.origin.random or name in self._lacking)
            ):
                facts = [survey.facts[n] for n in graph.reads[index] if n in survey.facts]
                return ReferenceFailure(
                    name,
                    gap.reason,
                    graph.inputs.keys() & graph.read_by(graph.ancestors(graph.writes[index])),
                    [fact.values or fact.shape for fact in facts],
                    len(survey.facts),
                    graph.inputs,
                )
        return None

    @functools.cached_property
    def _lacking(self) -> set[str]:
        return set(self.expected(self.origin.feeds).survey.gaps)

    def _counted(self, feeds: Feeds) -> Feeds:
        return {**feeds, **{name: count.at(feeds) for name, count in self.counts.items()}}

    def _at_bound(self, profile: Profile, bound: int) -> tuple[Feeds, Expected]:
        """Only shapes matter here, so any input of those shapes that is known will do."""
        sample = with_values(self.origin.feeds, profile, bound)
        feeds = self.filled(sample, corner(profile, bound))
        return self._known.get(_key(feeds)) or (feeds, self.expected(feeds))

    def _facts_at(self, profile: Profile, bound: int) -> Mapping[str, Fact]:
        feeds, expected = self._at_bound(self.consistent(profile), bound)
        survey = expected.survey
        facts = dict(survey.facts)
        if survey.gaps:
            graph = self.context.graph
            for name, inferred in infer_types(graph.model, graph.nodes, shapes_of(feeds)).items():
                if (shape := fixed_shape(inferred)) is not None:
                    facts.setdefault(name, Fact(shape, ""))
        return facts


def corner(profile: Profile, bound: int) -> dict[str, Shape]:
    """The shapes at a profile's min (0), opt (1) or max (2)."""
    return {name: span.shapes[bound] for name, span in profile.items()}


def with_values(sample: Feeds, profile: Profile, bound: int) -> Feeds:
    """Sets the inputs that hold a shape to what the profile has at that bound."""
    feeds = dict(sample)
    for name, span in profile.items():
        if span.values:
            feeds[name] = np.array(span.values[bound], sample[name].dtype).reshape(span.shapes[0])
    return feeds


def at_shapes(sample: Feeds, shapes: Mapping[str, Shape]) -> dict[str, np.ndarray]:
    return {n: stretch(value, shapes[n]) if n in shapes else value for n, value in sample.items()}


def same_feeds(one: Feeds, other: Feeds) -> bool:
    return all(_same(one[name], other[name]) for name in other)


def shapes_of(feeds: Feeds) -> dict[str, Shape]:
    return {name: value.shape for name, value in feeds.items()}


def size_of(feeds: Feeds) -> int:
    return sum(value.size for value in feeds.values())


def holds(profile: Profile, feeds: Feeds) -> bool:
    return all(
        within(span.values[0], tuple(feeds[name].reshape(-1).tolist()), span.values[2])
        if span.values
        else within(span.shapes[0], feeds[name].shape, span.shapes[2])
        for name, span in profile.items()
    )


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    return one is other or np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


def _key(feeds: Feeds) -> str:
    whole = {name: value for name, value in feeds.items() if value.dtype.kind in "iub"}
    few = {n: (v if v.size <= 16 else v.max()).tolist() for n, v in whole.items()}
    return repr((shapes_of(feeds), few))
