"""Step 1: builds the model as given, and looks for an input and a shape at which it is wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from bisect_trt.diagnose.explain.describe import listing, measurements, show_shapes
from bisect_trt.diagnose.locate.races import is_large, races
from bisect_trt.diagnose.locate.unfused import prefetch_unfused
from bisect_trt.diagnose.record import Fault, Record
from bisect_trt.diagnose.reproduce import gaps, invented
from bisect_trt.diagnose.reproduce.whole_model import Feeds, WholeModel, corner, shapes_of
from bisect_trt.errors import InconclusiveError
from bisect_trt.experiment import Outcome, Status
from bisect_trt.findings import Rate
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import State
from bisect_trt.trial import repeats as flaky
from bisect_trt.trial.spans import is_dynamic
from bisect_trt.trial.trial import Observation, Trial

_REBUILDS_OF_A_TIMED_BUILDER = 3


@dataclass(frozen=True, eq=False)
class Setup:
    sample: Sample
    profile: int = 0
    origin: Sample | None = None  # The user's sample that this one was stretched from.
    distinct: bool = False
    specialized: bool = False


@dataclass(frozen=True, eq=False)
class Reproduction:
    setup: Setup
    trial: Trial
    observation: Observation
    rate: Rate | None = None
    model_fault: Fault | None = None
    acceptable: bool | None = None  # By the user's own tolerance or judge, if there is one.

    @property
    def bad(self) -> bool:
        if self.model_fault or self.observation.outcome.failed:
            return True
        return bool(self.observation.symptom) if self.acceptable is None else not self.acceptable

    @property
    def unjudged(self) -> list[str]:
        found = self.observation.comparisons if self.acceptable is None else {}
        return [name for name in found if found[name].state is State.UNJUDGED]


def reproduce(model: WholeModel, record: Record) -> list[Reproduction]:
    """Every sample that the user gave, then the profile's shapes until one is bad."""
    seen: list[Reproduction] = []
    for setup in setups(model, record):
        if setup.origin and any(earlier.bad for earlier in seen):
            break
        seen.append(last := observe(model, setup, record, repeat=not seen))
        failed = last.observation.outcome
        if failed.failed and invented.leave_profile(
            model, setup.sample, setup.profile, failed, record
        ):
            return reproduce(model, record)
        shown = next((o for o in seen if o.bad), last)
        record.set(outputs=measurements(shown.observation.comparisons))
        if last.observation.outcome.status is not Status.RAN and not (
            last.observation.outcome.status is Status.BUILT and model.problem.profiles
        ):
            break
        if shown.bad and (setup.origin or setup.sample is model.problem.samples[-1]):
            break  # Before the reference is asked about the next shape.
    ran = [o.setup for o in seen if o.observation.outcome.status is Status.RAN]
    record.set(covers=tuple(_label(model, setup) for setup in ran))
    wrong = [o.setup.sample.label for o in seen if o.bad]
    if wrong and len(model.problem.samples) > 1:
        record.note(f"{len(wrong)} of {len(seen)} samples are wrong: {listing(wrong, 12)}.")
    return seen


def is_race(reproduction: Reproduction) -> bool:
    """A fault that varies by run, in a model so large that each build counts."""
    rate = reproduction.rate
    return bool(rate and rate.varies == "run") and is_large(reproduction.trial)


def trial_of(model: WholeModel, setup: Setup) -> Trial:
    trial = model.trial(setup.sample.feeds, setup.profile)
    if setup.specialized:
        trial = trial.but(specialized=True)
    model.share_expected(trial)
    return trial


def observe(model: WholeModel, setup: Setup, record: Record, repeat: bool = False) -> Reproduction:
    as_given = trial = trial_of(model, setup)
    # Recorded draws would hide a random operator that does not build.
    outcome = trial.attempt(build_only=True) if trial.graph.random else Outcome(Status.BUILT)
    if not outcome.failed:
        trial = gaps.without_randomness(trial, record)
        if repeat:
            prefetch_unfused(trial)
        with trial.expected.meanwhile(envelope=repeat and bool(model.context.engine.gpu)):
            outcome = trial.attempt()
    if fault := gaps.model_fault(trial):
        return Reproduction(setup, trial, trial.judge(Outcome(Status.BUILT)), model_fault=fault)
    if outcome.failed and trial is not as_given:
        if not (own := as_given.attempt()).failed:
            raise gaps.broken_by_us("recorded draws for its random operators", outcome)
        trial, outcome = as_given, own
    if outcome.status is not Status.RAN:
        return Reproduction(setup, trial, trial.judge(outcome))

    if (smaller := _halved_race(model, setup, trial)) is not None:
        if (seen := observe(model, smaller, record)).bad:
            return seen
    _check_who_ran(trial, outcome, record)
    if (judged := gaps.comparable(trial, record)) is not trial:
        trial, outcome = judged, judged.attempt()
        if outcome.failed:
            raise gaps.broken_by_us("values for the nodes that the reference lacks", outcome)
    observation, rate = trial.judge(outcome), None
    # On a GPU a run is cheap, and a race may need the larger shapes.
    if not outcome.failed and (repeat or observation.symptom or model.context.engine.gpu):
        observation, rate = flaky.repeat_runs(trial, observation)
    record.saw(observation.summary)
    rebuilds = model.context.options.rebuilds
    if rebuilds is None and observation.symptom and not model.context.engine.repeatable_builds:
        rebuilds = _REBUILDS_OF_A_TIMED_BUILDER
    if rebuilds and repeat and not rate and not observation.outcome.failed:
        observation, rate = flaky.repeat_builds(trial, observation, rebuilds)

    acceptable = None
    if (judge := model.problem.judge) and not observation.outcome.failed:
        expected = trial.expected.values(
            n for n in observation.comparisons if n in model.context.graph.outputs
        )
        acceptable = all(judge(n, value, observation.tensors[n]) for n, value in expected.items())
    return Reproduction(setup, trial, observation, rate, acceptable=acceptable)


def _halved_race(model: WholeModel, setup: Setup, trial: Trial) -> Setup | None:
    """If the runs differ at half the size too, that spares the reference the larger envelope."""
    if not (
        model.problem.profiles and model.context.engine.gpu and is_large(trial) and races(trial)
    ):
        return None
    feeds, profile = setup.sample.feeds, model.problem.profiles[setup.profile]
    shapes = {
        name: tuple(
            (low + now) // 2 for low, now in zip(span.shapes[0], feeds[name].shape, strict=True)
        )
        for name, span in profile.items()
    }
    smaller = model.near(feeds, shapes, profile)[0]
    if model.refusal(smaller) or shapes_of(smaller) == shapes_of(feeds):
        return None
    sample = dataclasses.replace(setup.sample, feeds=smaller, expected={})
    half = dataclasses.replace(setup, sample=sample)
    return half if races(model.trial(sample.feeds, setup.profile)) else None


def _check_who_ran(trial: Trial, outcome: Outcome, record: Record) -> None:
    graph = trial.graph
    if substituted := trial.expected.survey.substituted:
        record.note(f"ONNX's own evaluator stood in for ONNX Runtime at {listing(substituted)}.")
    if not outcome.elsewhere:
        return
    computing = {graph.nodes[index].name for index in trial.nodes - graph.derived}
    if len(outcome.elsewhere) >= len(computing):
        raise InconclusiveError(
            "ONNX Runtime gave none of the nodes to its TensorRT provider.", "See the log for why."
        )
    record.warn(f"TensorRT did not run {listing(outcome.elsewhere)}: another provider did.")


def setups(model: WholeModel, record: Record) -> Iterator[Setup]:
    """Of our own making, only those that the reference runs or that the user's shapes rule out."""
    invented.settle(model, record)
    tried: list[object] = []

    def is_new(number: int, feeds: Feeds, distinct: bool) -> bool:
        profile = model.problem.profiles[number] if model.problem.profiles else {}
        values = [feeds[name].tolist() for name in profile if profile[name].values]
        tried.append(key := (number, shapes_of(feeds), values, distinct))
        return tried.count(key) == 1

    some = False
    for sample in model.problem.samples:
        number = model.profile_holding(sample.feeds)
        if number is None:
            record.note(f"{sample.label} lies outside the profile, so it was only used to fill it.")
        else:
            some |= is_new(number, sample.feeds, False)
            yield Setup(sample, number)

    reason = ""
    for setup in _at_bounds(model, record):
        feeds = setup.sample.feeds
        if not (setup.specialized or is_new(setup.profile, feeds, setup.distinct)):
            continue
        if (refusal := model.refusal(feeds)) and not gaps.convicts(model, feeds, refusal):
            reason = invented.why_not(feeds, refusal)
            record.note(invented.dropped(setup.sample, refusal))
        else:
            some = True
            yield setup
    if not some:
        raise InconclusiveError(
            f"No input inside the profile could be made: the reference {reason}.",
            "Give a real input that lies inside it with --input.",
        )


def _at_bounds(model: WholeModel, record: Record) -> Iterator[Setup]:
    origin = model.origin
    for number, profile in enumerate(model.problem.profiles):
        for distinct in (False, True):
            for bound, bound_name in enumerate(("min", "opt", "max")):
                shapes = corner(profile, bound)
                grown = any(len(s) > 1 and s[0] > len(origin.feeds[n]) for n, s in shapes.items())
                if distinct and not grown:
                    continue
                filling = (", distinct rows" if distinct else ", copies") if grown else ""
                for feeds in model.near_bound(profile, bound, distinct):
                    moved = any(feeds[name].shape != shapes[name] for name in shapes)
                    if moved:
                        record.note(
                            f"The model needs {model.ties}, so a bound of the profile that breaks "
                            "this was tried at the nearest shapes inside."
                        )
                    label = f"{origin.label} {'near' if moved else 'at'} {bound_name}{filling}"
                    yield Setup(
                        Sample(label, feeds, random=origin.random), number, origin, distinct
                    )
        if model.context.engine.specializes and is_dynamic(profile):
            feeds = model.near_bound(profile, 1, distinct=True)[0]
            label = f"{origin.label} at opt, with shape-specialised kernels"
            sample = dataclasses.replace(origin, label=label, feeds=feeds, expected={})
            yield Setup(sample, number, origin, distinct=True, specialized=True)


def _label(model: WholeModel, setup: Setup) -> str:
    feeds = setup.sample.feeds
    made = invented.how_filled(model, feeds) if setup.origin else []
    return "; ".join((f"{setup.sample.label} ({show_shapes(shapes_of(feeds))})", *made))
