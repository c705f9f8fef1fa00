"""Tells a fault that comes and goes from a steady one, and measures its rate."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from bisect_trt.experiment import Outcome
from bisect_trt.findings import Rate
from bisect_trt.numerics.symptom import Match
from bisect_trt.thresholds import BUILDS_FOR_A_RATE, RUNS_FOR_A_RATE, RUNS_TO_AGREE
from bisect_trt.trial.trial import Observation, Trial

_REPEATED_ELEMENTS = 1 << 32
_ELEMENTS_A_NODE_COSTS = 1 << 16
_ELEMENTS_A_BYTE_COSTS = 8


def repeat_runs(trial: Trial, first: Observation) -> tuple[Observation, Rate | None]:
    """Runs the one engine again and again. Returns a wrong observation if any is."""
    affordable = _affordable_runs(trial, first.outcome)
    seen = [first]
    while len(seen) < min(RUNS_FOR_A_RATE if _suspicious(seen) else RUNS_TO_AGREE, affordable):
        outcome = trial.attempt(run_repeat=len(seen))
        seen.append(first if same_outcome(outcome, first.outcome) else trial.judge(outcome))
        if outcome.failed:
            return seen[-1], None
    return _tally(seen, "run")


def repeat_builds(
    trial: Trial, first: Observation, rebuilds: int
) -> tuple[Observation, Rate | None]:
    """Builds afresh `rebuilds` times, and more often if the answers differ."""
    seen = [first]
    while len(seen) <= rebuilds or (
        len(seen) < BUILDS_FOR_A_RATE and len({bool(s.symptom) for s in seen}) > 1
    ):
        observation = trial.judge(trial.attempt(build_repeat=len(seen)))
        if observation.outcome.failed:
            break
        seen.append(observation)
    return _tally(seen, "build")


def runs_to_agree(trial: Trial, outcome: Outcome) -> int:
    return min(RUNS_TO_AGREE, _affordable_runs(trial, outcome))


def _affordable_runs(trial: Trial, outcome: Outcome) -> int:
    """On a GPU, what costs time is moving the tensors there and back."""
    if trial.engine.gpu:
        work = _ELEMENTS_A_BYTE_COSTS * (
            outcome.size + sum(value.nbytes for value in trial.experiment.feeds.values())
        )
    else:
        weights = sum(math.prod(tensor.dims) for tensor in trial.graph.initializers.values())
        work = weights + trial.expected.elements + _ELEMENTS_A_NODE_COSTS * len(trial.nodes)
    return max(_REPEATED_ELEMENTS // max(work, 1), 2)


def _suspicious(seen: list[Observation]) -> bool:
    return any(observation.symptom or observation is not seen[0] for observation in seen)


def _tally(
    seen: list[Observation], varies: Literal["run", "build"]
) -> tuple[Observation, Rate | None]:
    wrong = [observation for observation in seen if observation.symptom]
    if not wrong:
        return seen[0], None
    if len(wrong) == len(seen) and (
        varies == "build"
        or all(s is wrong[0] or s.match(wrong[0].symptom) is Match.SAME for s in wrong)
    ):
        return wrong[0], None
    low, high = wilson_interval(len(wrong), len(seen))
    rate = Rate(varies, len(wrong), len(seen), round(low, 4), round(high, 4))
    return max(wrong, key=_worst_excess), rate


def _worst_excess(observation: Observation) -> float:
    return max(found.excess for found in observation.comparisons.values())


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
