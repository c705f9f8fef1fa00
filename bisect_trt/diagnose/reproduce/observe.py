"""Step 1: builds the model as given, and looks for an input and a shape at which it is wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from bisect_trt.diagnose.explain.describe import listing, measurements, show_shapes
from bisect_trt.diagnose.locate.races import is_large, races
from bisect_trt.diagnose.locate.unfused import foresee_glimpse
from bisect_trt.diagnose.record import Case, Casebook
from bisect_trt.diagnose.reproduce import gaps, invented
from bisect_trt.diagnose.reproduce.whole_model import Feeds, Stage, corner, shapes_of
from bisect_trt.errors import InconclusiveError
from bisect_trt.experiment import Outcome, Status
from bisect_trt.findings import Rate
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import State
from bisect_trt.trial import repeats as flaky
from bisect_trt.trial.spans import is_dynamic
from bisect_trt.trial.trial import Scene, Sighting

_REBUILDS_OF_A_TIMED_BUILDER = 3


@dataclass(frozen=True, eq=False)
class Trial:
    sample: Sample
    profile: int = 0
    origin: Sample | None = None  # The user's sample that this one was stretched from.
    distinct: bool = False
    specialized: bool = False


@dataclass(frozen=True, eq=False)
class Observation:
    trial: Trial
    scene: Scene
    sighting: Sighting
    rate: Rate | None = None
    model_fault: Case | None = None
    acceptable: bool | None = None  # By the user's own tolerance or judge, if there is one.

    @property
    def bad(self) -> bool:
        if self.model_fault or self.sighting.outcome.failed:
            return True
        return bool(self.sighting.symptom) if self.acceptable is None else not self.acceptable

    @property
    def unjudged(self) -> list[str]:
        found = self.sighting.comparisons if self.acceptable is None else {}
        return [name for name in found if found[name].state is State.UNJUDGED]


def reproduce(stage: Stage, book: Casebook) -> list[Observation]:
    """Every sample that the user gave, then the profile's shapes until one is bad."""
    seen: list[Observation] = []
    for trial in trials(stage, book):
        if trial.origin and any(earlier.bad for earlier in seen):
            break
        seen.append(last := observe(stage, trial, book, repeat=not seen))
        failed = last.sighting.outcome
        if failed.failed and invented.leave_profile(
            stage, trial.sample, trial.profile, failed, book
        ):
            return reproduce(stage, book)
        shown = next((o for o in seen if o.bad), last)
        book.set(outputs=measurements(shown.sighting.comparisons))
        if last.sighting.outcome.status is not Status.RAN and not (
            last.sighting.outcome.status is Status.BUILT and stage.problem.profiles
        ):
            break
        if shown.bad and (trial.origin or trial.sample is stage.problem.samples[-1]):
            break  # Before the reference is asked about the next shape.
    ran = [o.trial for o in seen if o.sighting.outcome.status is Status.RAN]
    book.set(covers=tuple(_label(stage, trial) for trial in ran))
    wrong = [o.trial.sample.label for o in seen if o.bad]
    if wrong and len(stage.problem.samples) > 1:
        book.note(f"{len(wrong)} of {len(seen)} samples are wrong: {listing(wrong, 12)}.")
    return seen


def is_race(observation: Observation) -> bool:
    """A fault that varies by run, in a model so large that each build counts."""
    rate = observation.rate
    return bool(rate and rate.varies == "run") and is_large(observation.scene)


def scene_of(stage: Stage, trial: Trial) -> Scene:
    scene = stage.scene(trial.sample.feeds, trial.profile)
    if trial.specialized:
        scene = scene.but(specialized=True)
    stage.share_truth(scene)
    return scene


def observe(stage: Stage, trial: Trial, book: Casebook, repeat: bool = False) -> Observation:
    as_given = scene = scene_of(stage, trial)
    # Recorded draws would hide a random operator that does not build.
    outcome = scene.attempt(build_only=True) if scene.graph.random else Outcome(Status.BUILT)
    if not outcome.failed:
        scene = gaps.without_randomness(scene, book)
        if repeat:
            foresee_glimpse(scene)
        with scene.truth.meanwhile(envelope=repeat and bool(stage.lab.engine.gpu)):
            outcome = scene.attempt()
    if fault := gaps.model_fault(scene):
        return Observation(trial, scene, scene.sighting(Outcome(Status.BUILT)), model_fault=fault)
    if outcome.failed and scene is not as_given:
        if not (own := as_given.attempt()).failed:
            raise gaps.broken_by_us("recorded draws for its random operators", outcome)
        scene, outcome = as_given, own
    if outcome.status is not Status.RAN:
        return Observation(trial, scene, scene.sighting(outcome))

    if (smaller := _halved_race(stage, trial, scene)) is not None:
        if (seen := observe(stage, smaller, book)).bad:
            return seen
    _check_who_ran(scene, outcome, book)
    if (judged := gaps.comparable(scene, book)) is not scene:
        scene, outcome = judged, judged.attempt()
        if outcome.failed:
            raise gaps.broken_by_us("values for the nodes that the reference lacks", outcome)
    sighting, rate = scene.sighting(outcome), None
    # On a GPU a run is cheap, and a race may need the larger shapes.
    if not outcome.failed and (repeat or sighting.symptom or stage.lab.engine.gpu):
        sighting, rate = flaky.repeat_runs(scene, sighting)
    book.saw(sighting.summary)
    rebuilds = stage.lab.tactics.rebuilds
    if rebuilds is None and sighting.symptom and not stage.lab.engine.repeatable_builds:
        rebuilds = _REBUILDS_OF_A_TIMED_BUILDER
    if rebuilds and repeat and not rate and not sighting.outcome.failed:
        sighting, rate = flaky.repeat_builds(scene, sighting, rebuilds)

    acceptable = None
    if (judge := stage.problem.judge) and not sighting.outcome.failed:
        expected = scene.truth.values(
            n for n in sighting.comparisons if n in stage.lab.graph.outputs
        )
        acceptable = all(judge(n, value, sighting.tensors[n]) for n, value in expected.items())
    return Observation(trial, scene, sighting, rate, acceptable=acceptable)


def _halved_race(stage: Stage, trial: Trial, scene: Scene) -> Trial | None:
    """If the runs differ at half the size too, that spares the reference the larger envelope."""
    if not (stage.problem.profiles and stage.lab.engine.gpu and is_large(scene) and races(scene)):
        return None
    feeds, profile = trial.sample.feeds, stage.problem.profiles[trial.profile]
    shapes = {
        name: tuple(
            (low + now) // 2 for low, now in zip(span.shapes[0], feeds[name].shape, strict=True)
        )
        for name, span in profile.items()
    }
    smaller = stage.near(feeds, shapes, profile)[0]
    if stage.refusal(smaller) or shapes_of(smaller) == shapes_of(feeds):
        return None
    sample = dataclasses.replace(trial.sample, feeds=smaller, expected={})
    half = dataclasses.replace(trial, sample=sample)
    return half if races(stage.scene(sample.feeds, trial.profile)) else None


def _check_who_ran(scene: Scene, outcome: Outcome, book: Casebook) -> None:
    graph = scene.graph
    if substituted := scene.truth.survey.substituted:
        book.note(f"ONNX's own evaluator stood in for ONNX Runtime at {listing(substituted)}.")
    if not outcome.elsewhere:
        return
    computing = {graph.nodes[index].name for index in scene.nodes - graph.derived}
    if len(outcome.elsewhere) >= len(computing):
        raise InconclusiveError(
            "ONNX Runtime gave none of the nodes to its TensorRT provider.", "See the log for why."
        )
    book.warn(f"TensorRT did not run {listing(outcome.elsewhere)}: another provider did.")


def trials(stage: Stage, book: Casebook) -> Iterator[Trial]:
    """Of our own making, only those that the reference runs or that the user's shapes rule out."""
    invented.settle(stage, book)
    tried: list[object] = []

    def is_new(number: int, feeds: Feeds, distinct: bool) -> bool:
        profile = stage.problem.profiles[number] if stage.problem.profiles else {}
        values = [feeds[name].tolist() for name in profile if profile[name].values]
        tried.append(key := (number, shapes_of(feeds), values, distinct))
        return tried.count(key) == 1

    some = False
    for sample in stage.problem.samples:
        number = stage.profile_holding(sample.feeds)
        if number is None:
            book.note(f"{sample.label} lies outside the profile, so it was only used to fill it.")
        else:
            some |= is_new(number, sample.feeds, False)
            yield Trial(sample, number)

    reason = ""
    for trial in _at_bounds(stage, book):
        feeds = trial.sample.feeds
        if not (trial.specialized or is_new(trial.profile, feeds, trial.distinct)):
            continue
        if (refusal := stage.refusal(feeds)) and not gaps.convicts(stage, feeds, refusal):
            reason = invented.why_not(feeds, refusal)
            book.note(invented.dropped(trial.sample, refusal))
        else:
            some = True
            yield trial
    if not some:
        raise InconclusiveError(
            f"No input inside the profile could be made: the reference {reason}.",
            "Give a real input that lies inside it with --input.",
        )


def _at_bounds(stage: Stage, book: Casebook) -> Iterator[Trial]:
    origin = stage.origin
    for number, profile in enumerate(stage.problem.profiles):
        for distinct in (False, True):
            for bound, bound_name in enumerate(("min", "opt", "max")):
                shapes = corner(profile, bound)
                grown = any(len(s) > 1 and s[0] > len(origin.feeds[n]) for n, s in shapes.items())
                if distinct and not grown:
                    continue
                filling = (", distinct rows" if distinct else ", copies") if grown else ""
                for feeds in stage.near_bound(profile, bound, distinct):
                    moved = any(feeds[name].shape != shapes[name] for name in shapes)
                    if moved:
                        book.note(
                            f"The model needs {stage.ties}, so a bound of the profile that breaks "
                            "this was tried at the nearest shapes inside."
                        )
                    label = f"{origin.label} {'near' if moved else 'at'} {bound_name}{filling}"
                    yield Trial(
                        Sample(label, feeds, random=origin.random), number, origin, distinct
                    )
        if stage.lab.engine.specializes and is_dynamic(profile):
            feeds = stage.near_bound(profile, 1, distinct=True)[0]
            label = f"{origin.label} at opt, with shape-specialised kernels"
            sample = dataclasses.replace(origin, label=label, feeds=feeds, expected={})
            yield Trial(sample, number, origin, distinct=True, specialized=True)


def _label(stage: Stage, trial: Trial) -> str:
    feeds = trial.sample.feeds
    made = invented.how_filled(stage, feeds) if trial.origin else []
    return "; ".join((f"{trial.sample.label} ({show_shapes(shapes_of(feeds))})", *made))
