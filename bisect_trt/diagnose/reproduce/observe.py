"""Builds the whole model, runs it on one sample, and says whether that is bad."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from bisect_trt.core.experiment import Experiment, Form, Outcome, Status
from bisect_trt.core.findings import Rate
from bisect_trt.diagnose.classify.invalid_node import InvalidNode, invalid_node
from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.locate.builds import rebuilds_wanted
from bisect_trt.diagnose.locate.pieces import likely_pieces
from bisect_trt.diagnose.locate.races import is_large, likely_block, races
from bisect_trt.diagnose.locate.stretches import likely_stretches
from bisect_trt.diagnose.reproduce import reference_limits
from bisect_trt.diagnose.reproduce.boundary import Shapes, boundary
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.whole_model import Setup, WholeModel, corner, size_of
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.thresholds import ENVELOPE_FACTOR, WANTED_REACH
from bisect_trt.trial import Observation, Repeats, Trial, flaky

_SMALL_INPUT = 1 << 20  # Of a larger one, the reference has enough to do while the engine builds.


@dataclass(frozen=True, eq=False)
class ModelRun:
    """What the whole model gave on one sample."""

    model: WholeModel
    setup: Setup
    trial: Trial
    observation: Observation
    rate: Rate | None = None  # How often it is wrong, if runs or builds differ.
    invalid: InvalidNode | None = None  # A node that no engine could run on this sample.
    criterion: Criterion = Criterion.NOT_APPLIED
    times_run: int = 1
    runs_alike: bool = True
    # Outputs on which two runs differ, where that was seen before any was judged.
    apart: Mapping[str, Comparison] = field(default_factory=dict)
    void: str = ""  # If we made this input up: why its results show nothing either way.

    @property
    def bad(self) -> bool:
        """Whether it failed or is wrong. A criterion of the user's overrules the envelope."""
        if self.invalid or self.observation.outcome.failed:
            return True
        if self.criterion is Criterion.NOT_APPLIED:
            return bool(self.observation.symptom)
        return self.criterion is Criterion.MISSED

    @property
    def only_misses_criterion(self) -> bool:
        return self.criterion is Criterion.MISSED and not self.observation.symptom

    @property
    def unjudged(self) -> list[str]:
        found = self.observation.comparisons if self.criterion is Criterion.NOT_APPLIED else {}
        return [name for name in found if found[name].state is State.UNJUDGED]

    @property
    def is_race(self) -> bool:
        """A fault that varies by run, in a model so large that each build counts."""
        return bool(self.rate and self.rate.varies == "run") and is_large(self.trial)


def observe(model: WholeModel, setup: Setup, repeats: Repeats, *, first: bool = False) -> ModelRun:
    trial, outcome = _build_and_run(model.trial_of(setup).repeating(repeats), first=first)
    if invalid := invalid_node(trial):
        unjudged = trial.judge(Outcome(Status.BUILT))
        return ModelRun(model, setup, trial, unjudged, invalid=invalid)
    ran = outcome.status is Status.RAN or outcome.stage == "run"
    if ran and (setup.sample.random or setup.origin) and (void := model.unfair(setup.sample.feeds)):
        unjudged = Observation(Outcome(Status.RAN), {}, {}, Symptom({}))
        return ModelRun(model, setup, trial, unjudged, void=void)
    if outcome.status is not Status.RAN:
        return ModelRun(model, setup, trial, trial.judge(outcome))
    racing = bool(model.problem.profiles and trial.engine.gpu) and is_large(trial) and races(trial)
    if racing and (smaller := _smallest_race(model, setup, trial)):
        run = observe(model, smaller, repeats)
        if run.bad:
            return run
    _note_fallbacks(trial, outcome)
    trial, outcome = reference_limits.comparable(trial, outcome)
    # If this run of a race is a close call, another will be plainly wrong.
    return observe_runs(model, setup, trial, trial.judge(outcome, refine=not racing), first=first)


def observe_runs(
    model: WholeModel, setup: Setup, trial: Trial, observed: Observation, *, first: bool
) -> ModelRun:
    """`observed` is one run of the trial. The `first` input gets the most repeats."""
    if observed.outcome.status is not Status.RAN:
        return ModelRun(model, setup, trial, observed)
    # A race may need the larger shapes, but hardly other data.
    seconds = trial.engine.repeat_seconds / (1 if first or setup.origin else 10)
    repeated = _repeated(trial, observed, first=first, seconds=seconds)
    observation, rate = repeated.observation, repeated.rate
    criterion = model.by_criterion(trial, observation)
    if criterion is Criterion.MET:  # Every other run has to meet it too.
        for other in repeated.every:
            if other is not observation and model.by_criterion(trial, other) is not Criterion.MET:
                observation, criterion = other, Criterion.MISSED
                break
    trial = trial.repeating(trial.repeats.after(rate or repeated.straying))
    runs, alike = repeated.runs, repeated.alike
    return ModelRun(model, setup, trial, observation, rate, None, criterion, runs, alike)


def without_running(model: WholeModel, sample: Sample) -> ModelRun:
    """A run with no engine's values, for a sample that only the reference is given."""
    trial = model.trial(sample.feeds)
    return ModelRun(model, Setup(sample), trial, trial.judge(Outcome(Status.BUILT)))


def _build_and_run(as_given: Trial, *, first: bool) -> tuple[Trial, Outcome]:
    # Recorded draws would hide a random operator that does not build.
    if as_given.graph.random and (outcome := as_given.attempt(build_only=True)).failed:
        return as_given, outcome
    trial = reference_limits.without_randomness(as_given)
    begun = first and trial.begin()
    # Probe the rounding now, since a probe after the build would unload the engine.
    trial.context.rounding(trial.graph, trial.experiment.config)
    if begun:
        trial.prefetch(_likely_next(trial))
    with trial.expected.meanwhile(envelope=first and bool(trial.engine.gpu)):
        outcome = trial.attempt()
    if not outcome.failed or trial is as_given or invalid_node(trial):
        return trial, outcome
    own = as_given.attempt()
    if not own.failed:
        raise stops.broken_by_our_values(outcome, draws=True)
    return as_given, own


def _likely_next(trial: Trial) -> Iterator[Experiment | None]:
    """The stretches follow if the outputs are right, and the pieces if they are wrong."""
    if trial.engine.cannot_run or size_of(trial.experiment.feeds) > _SMALL_INPUT:
        return
    if ENVELOPE_FACTOR * trial.expected.summed_rounding > WANTED_REACH:
        yield likely_stretches(trial)
    yield from likely_pieces(trial.but(form=Form.COPY))


def _repeated(
    trial: Trial, observed: Observation, *, first: bool, seconds: float
) -> flaky.Repeated:
    """Runs again, and builds again, for a fault that comes and goes."""
    repeated = flaky.Repeated(observed)
    if first or observed.symptom or seconds or trial.repeats.runs_differ:
        repeated = flaky.repeat_runs(trial, observed, seconds)
    observed = repeated.observation
    trial.listener.saw(observed.summary)
    steady = not (repeated.rate or repeated.straying or observed.outcome.failed)
    ours = not trial.experiment.engine_file
    if first and steady and ours and (rebuilds := rebuilds_wanted(trial, observed)):
        rebuilt = flaky.repeat_builds(trial, observed, rebuilds)
        every = (*repeated.every, *rebuilt.every[1:])
        return repeated._replace(observation=rebuilt.observation, rate=rebuilt.rate, every=every)
    return repeated


def _smallest_race(model: WholeModel, setup: Setup, trial: Trial) -> Setup | None:
    """The smallest input on which the runs still differ, whose envelope costs less."""
    feeds, profile = setup.sample.feeds, model.problem.profiles[setup.profile]
    racing: list[Setup] = []

    def runs_differ(shapes: Shapes) -> bool | None:
        smaller = model.near(feeds, shapes, profile)[0]
        if model.refusal(smaller) or size_of(smaller) >= size_of(feeds):
            return None
        if differ := races(model.trial(smaller, setup.profile).repeating(trial.repeats)):
            racing.append(setup.on(smaller))
        return differ

    lowest = corner(profile, 0)
    if not runs_differ(lowest):
        boundary(lowest, {name: feeds[name].shape for name in profile}, runs_differ)
    if not racing:  # The search will be at these shapes, once the reference has judged them.
        trial.prefetch(likely_block(trial.but(form=Form.COPY)))
    return racing[-1] if racing else None


def _note_fallbacks(trial: Trial, outcome: Outcome) -> None:
    if substituted := trial.expected.survey.substituted:
        trial.listener.note(notes.evaluator_stood_in(substituted))
    if outcome.elsewhere and len(outcome.elsewhere) >= len(trial.nodes - trial.graph.derived):
        raise stops.nothing_on_tensorrt()
    if outcome.elsewhere:
        trial.listener.warn(notes.ran_elsewhere(outcome.elsewhere))
