"""Tells a fault that comes and goes from a steady one, and measures its rate."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from bisect_trt.core.experiment import Outcome
from bisect_trt.core.findings import Rate
from bisect_trt.graph.index import all_nodes
from bisect_trt.graph.types import is_standard
from bisect_trt.numerics.chunks import identical
from bisect_trt.numerics.compare import Comparison
from bisect_trt.numerics.symptom import Match
from bisect_trt.thresholds import (
    BUILDS_FOR_A_RATE,
    LEAST_STRAYING,
    RUNS_FOR_A_RATE,
    RUNS_TO_AGREE,
    STRAYING_SHARE,
)
from bisect_trt.trial.repeats import Repeats
from bisect_trt.trial.trial import Observation, Trial

_REPEATED_ELEMENTS = 1 << 32
_ELEMENTS_A_NODE_COSTS = 1 << 16
_ELEMENTS_A_BYTE_COSTS = 8


class Repeated(NamedTuple):
    """What many runs of one engine showed, or many builds."""

    observation: Observation  # A wrong one, if any is.
    rate: Rate | None = None
    runs: int = 1
    straying: Rate | None = None  # Of a race beside a fault that is in every run.
    alike: bool = True  # Bit for bit.
    every: tuple[Observation, ...] = ()  # Each different result that was judged.


def repeat_runs(trial: Trial, first: Observation, seconds: float) -> Repeated:
    """Runs the one engine back to back."""
    affordable = _affordable_runs(trial, first.outcome)
    for_a_rate = min(RUNS_FOR_A_RATE, affordable)
    if first.symptom:
        outcome = trial.attempt(runs=for_a_rate)
        again = bool(seconds and not _all_identical_to(outcome, first))
    else:
        outcome = trial.attempt(runs=min(RUNS_TO_AGREE, affordable), seconds=seconds)
        again = bool(outcome.others) and outcome.runs < for_a_rate
    outcomes = [outcome]
    if again and not outcome.failed:
        outcomes.append(trial.attempt(runs=for_a_rate, seconds=seconds))
    if outcomes[-1].failed:
        return Repeated(trial.judge(outcomes[-1]), runs=0)
    seen = [(first, 1)]
    for outcome in outcomes:
        judged = [first] if _all_identical_to(outcome, first) else trial.judge_runs(outcome)
        # Where no result recurs, those that were kept are a fair sample, and all that we know.
        sample = not _has_repeated_result(outcome) and any(each.symptom for each in judged[:-1])
        seen += zip(judged, outcome.counts if sample else _with_unkept_runs(outcome), strict=True)
    runs, (worst, rate) = 1 + sum(each.runs for each in outcomes), _tally(seen, "run")
    always = worst.symptom and (
        rate is None or (rate.wrong == rate.trials and _has_repeated_result(outcome))
    )
    every = tuple(dict.fromkeys(each for each, _ in seen))
    if always and (straying := _rate_of_outliers(trial, outcome, worst)):
        worst = max(judged, key=lambda each: each.severity)
        return Repeated(worst, None, runs, straying, alike=False, every=every)
    return Repeated(
        worst, rate, runs, None, all(_all_identical_to(each, first) for each in outcomes), every
    )


def repeats_needed(trial: Trial, observed: Observation) -> Repeats:
    """How often a cut or a splice must be repeated, going by its own runs.

    The whole model's count may be too low, since another fault can hide a race from its outputs.
    """
    if trial.repeats.comes_and_goes or trial.repeats.builds > 1:
        return trial.repeats
    repeated = repeat_runs(trial, observed, 0.0)
    if (rate := repeated.rate) and rate.wrong == 1 and not trial.engine.repeatable_builds:
        return trial.repeats  # That run may have been of another build.
    return trial.repeats.after(rate or repeated.straying)


def _has_repeated_result(outcome: Outcome) -> bool:
    """Whether two of the runs gave the same result."""
    return max(outcome.counts) > 1


def _rate_of_outliers(trial: Trial, outcome: Outcome, observed: Observation) -> Rate | None:
    """How often a run leaves the commonest result, by more than sums in a changing order would."""
    if not outcome.others:
        return None
    commonest = outcome.results[outcome.counts.index(max(outcome.counts))]
    usual = {name: commonest.tensors[name] for name in observed.comparisons}
    least = {
        name: 0.0 if _has_repeated_result(outcome) else STRAYING_SHARE * found.reach
        for name, found in observed.comparisons.items()
    }

    def strays(run: Outcome) -> bool:
        apart = differences(trial, usual, run.tensors)
        return any(found.wrong and found.error >= least[name] for name, found in apart.items())

    rate = _rate("run", zip(map(strays, outcome.results), _with_unkept_runs(outcome), strict=True))
    return rate if rate.low >= LEAST_STRAYING else None


def _all_identical_to(outcome: Outcome, first: Observation) -> bool:
    return not outcome.others and same_outcome(outcome, first.outcome)


def _with_unkept_runs(outcome: Outcome) -> list[int]:
    """The count of each result, with the runs whose results were not kept shared out.

    They go to the results that came only once, leaving out the one that is farthest off.
    """
    counts, unkept = list(outcome.counts), outcome.runs - sum(outcome.counts)
    rare = [place for place, count in enumerate(counts[:-1]) if count == 1] or [len(counts) - 1]
    for turn, place in enumerate(rare):
        counts[place] += (unkept + turn) // len(rare)
    return counts


def repeat_builds(trial: Trial, first: Observation, rebuilds: int) -> Repeated:
    """Builds afresh `rebuilds` times, and more often if the answers differ."""
    seen = [first]
    while len(seen) <= rebuilds or (
        len(seen) < BUILDS_FOR_A_RATE and len({bool(s.symptom) for s in seen}) > 1
    ):
        observation = trial.judge(trial.attempt(build_repeat=len(seen)))
        if observation.outcome.failed:
            break
        seen.append(observation)
    worst, rate = _tally([(observation, 1) for observation in seen], "build")
    return Repeated(worst, rate, every=tuple(seen))


def runs_to_agree(trial: Trial, outcome: Outcome) -> int:
    return min(RUNS_TO_AGREE, _affordable_runs(trial, outcome))


def _affordable_runs(trial: Trial, outcome: Outcome) -> int:
    """How many runs fit a fixed amount of work. On a GPU, that is mostly moving the tensors."""
    if trial.engine.gpu:
        work = _ELEMENTS_A_BYTE_COSTS * (
            outcome.size + sum(value.nbytes for value in trial.experiment.feeds.values())
        )
    else:
        weights = sum(math.prod(tensor.dims) for tensor in trial.graph.initializers.values())
        work = weights + trial.expected.elements + _ELEMENTS_A_NODE_COSTS * len(trial.nodes)
        # ONNX Runtime's CPU provider gives each element of a product to one thread, so repeats
        # of large products cost much and can show little.
        if not trial.engine.repeat_seconds and not _may_race_on_a_cpu(trial):
            work += trial.expected.multiplications
    return max(_REPEATED_ELEMENTS // max(work, 1), 2)


def _may_race_on_a_cpu(trial: Trial) -> bool:
    """Threads write to the same place in a scatter, and may do anything in a plugin."""
    nodes = all_nodes(trial.graph.nodes[index] for index in trial.nodes)
    return any(node.op_type.startswith("Scatter") or not is_standard(node) for node in nodes)


def _tally(
    seen: list[tuple[Observation, int]], varies: Literal["run", "build"]
) -> tuple[Observation, Rate | None]:
    """The worst result, and the rate of wrong ones unless the fault is steady."""
    wrong = [observation for observation, _ in seen if observation.symptom]
    if not wrong:
        return seen[0][0], None
    if len(wrong) == len(seen) and (
        varies == "build"
        or all(s is wrong[0] or s.match(wrong[0].symptom) is Match.SAME for s in wrong)
    ):
        return wrong[0], None
    rate = _rate(varies, [(bool(observation.symptom), count) for observation, count in seen])
    return max(wrong, key=lambda observation: observation.severity), rate


def _rate(varies: Literal["run", "build"], tries: Iterable[tuple[bool, int]]) -> Rate:
    hits = trials = 0
    for hit, count in tries:
        trials += count
        if hit:
            hits += count
    low, high = wilson_interval(hits, trials)
    return Rate(varies, hits, trials, round(low, 4), round(high, 4))


def wilson_interval(hits: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    centre = (hits + z * z / 2) / (trials + z * z)
    margin = z * math.sqrt(hits * (trials - hits) / trials + z * z / 4) / (trials + z * z)
    return max(centre - margin, 0.0), min(centre + margin, 1.0)


def same_outcome(one: Outcome, other: Outcome) -> bool:
    return one.tensors.keys() == other.tensors.keys() and all(
        identical(value, other.tensors[name]) for name, value in one.tensors.items()
    )


def differences(
    trial: Trial, first: Mapping[str, np.ndarray], again: Mapping[str, np.ndarray]
) -> dict[str, Comparison]:
    """Compares the tensors on which two runs are not identical."""
    return {
        name: trial.expected.between(name, value, again[name])
        for name, value in first.items()
        if not identical(value, again[name])
    }
