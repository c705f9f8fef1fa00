"""Outputs that rounding alone ruins, and the node that magnifies it, if there is one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from bisect_trt.diagnose.fault import Cause, Fault
from bisect_trt.diagnose.locate.stretches import Growth
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.noise import EXACT_OPS
from bisect_trt.thresholds import BLIND_ERROR, RUINOUS_ERROR, SUDDEN_GAIN
from bisect_trt.trial import Observation, Trial

_SUMS = frozenset("""Add Conv Einsum Gemm MatMul ReduceMean ReduceSum Sub Sum""".split())


@dataclass(frozen=True, eq=False)
class LostDigits(Fault):
    outputs: tuple[str, ...] = ()
    growth: Growth | None = None  # If every stretch was seen to be right.
    float32_cures: bool = True


def ruined(comparisons: Mapping[str, Comparison]) -> list[str]:
    """The outputs that are no fault of the engine's, and still too far off to be of use."""
    return [
        name
        for name, found in comparisons.items()
        if found.state is State.UNJUDGED or (found.right and found.error > RUINOUS_ERROR)
        if not found.slightly
    ]


def lost_digits(trial: Trial, observed: Observation, outputs: list[str]) -> LostDigits | None:
    if not trial.expected.low_precision:
        return None
    before, after = observed.comparisons, trial.observe(widened=trial.nodes).comparisons
    cured = (
        n in after and after[n].right and after[n].error < before[n].error / 4 for n in outputs
    )
    if not all(cured):
        return None

    graph = trial.graph
    facts = trial.expected.ask(outputs, Question(rounded_runs=3, ranges=True)).facts
    final = min(before[name].noise for name in outputs)
    gains = {}
    for index in graph.ancestors(outputs, trial.given) - graph.derived:
        made, read = (
            max((facts[name].noise for name in names if name in facts), default=0.0)
            for names in (graph.writes[index], graph.reads[index])
        )
        if graph.nodes[index].op_type in EXACT_OPS:
            made = 0.0  # It only moves values. Its noise is that of a tie in what picks them.
        one_rounding = 0.5 * 2.0 ** -trial.expected.bits(graph.writes[index][0])
        # A jump that leaves the noise far below that of the outputs is not what ruins them.
        gains[index] = made / max(read, one_rounding) if made * SUDDEN_GAIN > final else 0.0
    index = max(gains, key=gains.__getitem__)
    how = "cancellation" if graph.nodes[index].op_type in _SUMS else "amplification"
    nodes = frozenset({index}) if gains[index] >= SUDDEN_GAIN else frozenset()
    cause = Cause(how if nodes else "drift", index, gains[index])
    return LostDigits(
        trial,
        "precision",
        nodes,
        proven=False,
        observation=observed,
        cause=cause,
        outputs=tuple(outputs),
    )


def magnified_rounding(trial: Trial, observed: Observation, growth: Growth) -> LostDigits | None:
    """The fault of a model that magnifies even FP32's rounding, or that of TF32 products."""
    found = observed.comparisons
    far = tuple(name for name in found if BLIND_ERROR < found[name].error < math.inf)
    if not far:
        return None
    cause = Cause("drift", trial.graph.producer[growth.end])
    fault = LostDigits(trial, "precision", observation=observed, cause=cause, outputs=far)
    return replace(fault, growth=growth, float32_cures=False)
