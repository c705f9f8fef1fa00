"""Tells a fault that comes and goes from a steady one, and sets how often a pass is repeated."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from bisect_trt.experiment import Outcome
from bisect_trt.findings import Rate
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial.trial import Scene, Sighting

# A passing experiment is repeated until a fault at the measured rate would have shown this surely.
CONFIDENCE = 0.999
_RUNS_TO_AGREE = 16
_RUNS_FOR_A_RATE = 48
_BUILDS_FOR_A_RATE = 16
_MOST_REPEATS = {"run": 400, "build": 40}
_REPEATED_ELEMENTS = 1 << 32
_ELEMENTS_A_NODE_COSTS = 1 << 16
_ELEMENTS_A_BYTE_COSTS = 8


def repeat_runs(scene: Scene, first: Sighting) -> tuple[Sighting, Rate | None]:
    """Runs the one engine again and again. Returns a wrong sighting if any is."""
    affordable = _affordable_runs(scene, first.outcome)
    sightings = [first]
    while len(sightings) < min(
        _RUNS_FOR_A_RATE if _suspicious(sightings) else _RUNS_TO_AGREE, affordable
    ):
        outcome = scene.attempt(run_trial=len(sightings))
        sightings.append(first if same_outcome(outcome, first.outcome) else scene.sighting(outcome))
        if outcome.failed:
            return sightings[-1], None
    return _tally(scene, sightings, "run")


def repeat_builds(scene: Scene, first: Sighting, rebuilds: int) -> tuple[Sighting, Rate | None]:
    """Builds afresh `rebuilds` times, and more often if the answers differ."""
    sightings = [first]
    while len(sightings) <= rebuilds or (
        len(sightings) < _BUILDS_FOR_A_RATE and len({bool(s.symptom) for s in sightings}) > 1
    ):
        sighting = scene.sighting(scene.attempt(build_trial=len(sightings)))
        if sighting.outcome.failed:
            break
        sightings.append(sighting)
    return _tally(scene, sightings, "build")


def runs_to_agree(scene: Scene, outcome: Outcome) -> int:
    return min(_RUNS_TO_AGREE, _affordable_runs(scene, outcome))


def repeats_to_pass(rate: Rate) -> int:
    if rate.wrong == rate.trials:
        return 1
    needed = math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - min(max(rate.low, 1e-4), 0.99)))
    return min(needed, _MOST_REPEATS[rate.varies])


def _affordable_runs(scene: Scene, outcome: Outcome) -> int:
    """On a GPU, what costs time is moving the tensors there and back."""
    if scene.lab.engine.gpu:
        work = _ELEMENTS_A_BYTE_COSTS * (
            outcome.size + sum(value.nbytes for value in scene.experiment.feeds.values())
        )
    else:
        weights = sum(math.prod(tensor.dims) for tensor in scene.graph.initializers.values())
        work = weights + scene.truth.elements + _ELEMENTS_A_NODE_COSTS * len(scene.nodes)
    return max(_REPEATED_ELEMENTS // max(work, 1), 2)


def _suspicious(sightings: list[Sighting]) -> bool:
    return any(sighting.symptom or sighting is not sightings[0] for sighting in sightings)


def _tally(
    scene: Scene, sightings: list[Sighting], varies: Literal["run", "build"]
) -> tuple[Sighting, Rate | None]:
    wrong = [sighting for sighting in sightings if sighting.symptom]
    if not wrong:
        return sightings[0], None
    if len(wrong) == len(sightings) and (
        varies == "build"
        or all(s is wrong[0] or s.match(wrong[0].symptom) is Match.SAME for s in wrong)
    ):
        return wrong[0], None
    low, high = wilson_interval(len(wrong), len(sightings))
    rate = Rate(varies, len(wrong), len(sightings), round(low, 4), round(high, 4))
    if varies == "run":
        scene.lab.runs_to_pass = max(repeats_to_pass(rate), scene.lab.runs_to_pass)
        scene.lab.runs_differ = True
    else:
        scene.lab.builds_to_pass = repeats_to_pass(rate)
    return max(wrong, key=_worst_excess), rate


def _worst_excess(sighting: Sighting) -> float:
    return max(found.excess for found in sighting.comparisons.values())


def wilson_interval(hits: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    centre = (hits + z * z / 2) / (trials + z * z)
    margin = z * math.sqrt(hits * (trials - hits) / trials + z * z / 4) / (trials + z * z)
    return max(centre - margin, 0.0), min(centre + margin, 1.0)


def identical(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and np.asarray(one).tobytes() == other.tobytes()


def same_outcome(one: Outcome, other: Outcome) -> bool:
    return one.tensors.keys() == other.tensors.keys() and all(
        identical(value, other.tensors[name]) for name, value in one.tensors.items()
    )
