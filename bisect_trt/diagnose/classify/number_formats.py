"""Tells the limits of FP16 and BF16 from a fault of the engine, and says them in numbers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from bisect_trt.diagnose.classify.inner_range import is_right, scaled_into_range
from bisect_trt.diagnose.explain.describe import listing, measurements, node_infos
from bisect_trt.diagnose.record import Fault, Record
from bisect_trt.diagnose.reduce.isolate import Cut
from bisect_trt.experiment import Outcome, Status
from bisect_trt.findings import Evidence, Finding
from bisect_trt.graph.weights import read_tensor
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.rounding import is_float, largest_finite, largest_magnitude, overflows_from
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial.trial import Observation, Trial

_TITLES = {"float16": "FP16", "bfloat16": "BF16"}
_SUDDEN_GAIN = 20.0
_RUINOUS_ERROR = 0.1
_MOST_TRIED_APART = 8  # Each try is a pass of the reference.
_SUMS = frozenset("""Add Conv Einsum Gemm MatMul ReduceMean ReduceSum Sub Sum""".split())


@dataclass(frozen=True)
class Cause:
    name: str
    message: str
    node: int = -1


def cause_of(cut: Cut, cured_by_float32: bool) -> Cause | None:
    """Only if FP32 cures the engine, and the format is shown to be why."""
    trial = cut.trial
    if not trial.expected.low_precision:
        return None
    held = trial.expected.held_strictly(frozenset())
    narrow, symptom = trial.judge(Outcome(Status.RAN, held)), cut.observation.symptom
    # An engine that also accumulates in 16 bits overflows in more elements than the reference.
    both_overflow = any(
        narrow.comparisons[name].state is wrong.comparison.state is State.NON_FINITE
        for name, wrong in symptom.wrong.items()
    )
    if not both_overflow and narrow.match(symptom) is not Match.SAME:
        return _overflow_inside(cut)
    # A cut's outputs keep their type, so widening inside it cannot cure an overflow there.
    if not cured_by_float32 and not (both_overflow and overflows(trial)):
        widened = trial.observe(widened=trial.nodes)
        if widened.outcome.failed or widened.symptom:
            return None
    causes = (*overflows(trial), *clamped_constants(trial), *_underflows(trial))
    first = trial.graph.nodes[min(cut.part.nodes)].name
    return (
        causes[0] if causes else Cause("rounding", f"{first} needs more digits than its type has")
    )


def _overflow_inside(cut: Cut) -> Cause | None:
    """The reference computes each node in FP32, so only the engine can show this."""
    trial, index = cut.trial, min(cut.part.nodes)
    if len(cut.part.nodes) > 1 or not (
        divisors := scaled_into_range(trial, cut.observation, index)
    ):
        return None
    if not is_right(trial.observe(widened=trial.nodes)):
        return None
    dtype = trial.expected.formats[index]
    smaller = listing(f"{name} divided by {divisor}" for name, divisor in divisors.items())
    message = (
        f"A value inside {trial.graph.nodes[index].name} passes {largest_finite(dtype):.5g}, "
        f"where {_TITLES[dtype.name]} ends: it is right in FP32, and with {smaller}"
    )
    return Cause("overflow", message, index)


def overflows(trial: Trial) -> list[Cause]:
    """Where, on this input, a value first exceeds the type that the candidate holds it in."""
    graph = trial.graph
    over: set[str] = set()
    causes = []
    for index, dtype in trial.expected.formats.items():
        limit, end = largest_finite(dtype), overflows_from(dtype)
        read, made = (
            [name for name in names if trial.expected.peak(name) >= end]
            for names in (graph.reads[index], graph.writes[index])
        )
        # A mask value such as -3.4e38 is clamped, and stays a mask.
        inherited = any(name in over or graph.is_derived(name) for name in read)
        given = [name for name in read if name in graph.inputs]
        over.update(made, given)
        if (given or made) and not inherited and index not in graph.derived:
            subject = f"The input {given[0]}" if given else graph.nodes[index].name
            reaches = f"{subject} reaches {trial.expected.peak((given or made)[0]):.3g}"
            causes.append(
                Cause("overflow", f"{reaches}; {_TITLES[dtype.name]} ends at {limit:.5g}", index)
            )
    masks = [cause for cause in causes if _may_apply_a_mask(trial, cause.node)]
    return [cause for cause in causes if cause not in masks] + _harmful(trial, masks)


def _may_apply_a_mask(trial: Trial, index: int) -> bool:
    """It reads a value that is at the end of the range already, as a mask is on purpose."""
    names = trial.graph.reads[index]
    weights = (value for value in _constants(trial, names).values() if is_float(value.dtype))
    peak = max((*map(trial.expected.peak, names), *map(largest_magnitude, weights)))
    return peak > largest_finite(trial.expected.formats[index]) / 2


def _harmful(trial: Trial, causes: list[Cause]) -> list[Cause]:
    """Those that spoil an output when they alone are held to their type."""
    groups = defaultdict(set)
    for cause in causes:
        alike = len(causes) > _MOST_TRIED_APART and trial.graph.nodes[cause.node].op_type
        groups[alike or cause.node].add(cause.node)
    harmless: set[int] = set()
    for nodes in groups.values():
        held = trial.expected.held_strictly(trial.nodes - nodes)
        found = trial.expected.judge(held).values()
        if len(found) == len(trial.outputs) and not any(
            each.wrong or math.isinf(each.error) for each in found
        ):
            harmless |= nodes
    return [cause for cause in causes if cause.node not in harmless]


def clamped_constants(trial: Trial) -> list[Cause]:
    graph = trial.graph
    return [
        Cause(
            "clamped constant",
            f"{graph.nodes[index].name} reads a constant of {trial.expected.peak(name):.3g}, which "
            f"{_TITLES[dtype.name]} clamps to {largest_finite(dtype):.5g}",
        )
        for index, dtype in trial.expected.formats.items()
        for name in graph.reads[index]
        if name in graph.initializers or graph.producer.get(name) in graph.literals
        if trial.expected.peak(name) > largest_finite(dtype)
    ]


def out_of_range(trial: Trial) -> set[int]:
    """The nodes that read or write a value which is too large for the type that they work in."""
    graph = trial.graph
    return {
        index
        for index, dtype in trial.expected.formats.items()
        for name in (*graph.reads[index], *graph.writes[index])
        if trial.expected.peak(name) >= overflows_from(dtype)
    }


def warn_of_ranges(trial: Trial, record: Record) -> None:
    """Needs only the reference, so it also works with no GPU."""
    if not trial.expected.low_precision:
        return
    if found := overflows(trial):
        names = listing(trial.graph.nodes[cause.node].name for cause in found)
        more = f" {len(found)} nodes overflow in all: {names}." if len(found) > 1 else ""
        hidden = " This engine hides it, but another build or an extra output may not."
        record.warn(f"{found[0].message}.{more}{'' if trial.context.engine.cannot_run else hidden}")
    if trial.experiment.config.precision and (found := clamped_constants(trial)):
        more = f" ({len(found)} nodes in all)" if len(found) > 1 else ""
        record.warn(f"{found[0].message}{more}.")


def ruined(comparisons: Mapping[str, Comparison]) -> list[str]:
    """The outputs that are no fault of the engine's, and still too far off to be of use."""
    return [
        name
        for name, found in comparisons.items()
        if found.state is State.UNJUDGED or (found.right and found.error > _RUINOUS_ERROR)
    ]


def loss_of_digits(trial: Trial, observation: Observation, outputs: list[str]) -> Fault | None:
    """For outputs that rounding alone ruins: the node that magnifies it, if there is one."""
    if not trial.expected.low_precision:
        return None
    widened = trial.observe(widened=trial.nodes)
    before, after = observation.comparisons, widened.comparisons
    if not all(
        n in after and after[n].right and after[n].error < before[n].error / 4 for n in outputs
    ):
        return None

    graph = trial.graph
    facts = trial.expected.ask(outputs, Question(trials=3, ranges=True)).facts
    final = min(before[name].noise for name in outputs)
    gains = {}
    for index in graph.ancestors(outputs, trial.given) - graph.derived:
        made, read = (
            max((facts[name].noise for name in names if name in facts), default=0.0)
            for names in (graph.writes[index], graph.reads[index])
        )
        one_rounding = 0.5 * 2.0 ** -trial.expected.bits(graph.writes[index][0])
        # A jump that leaves the noise far below that of the outputs is not what ruins them.
        gains[index] = made / max(read, one_rounding) if made * _SUDDEN_GAIN > final else 0.0
    index = max(gains, key=gains.__getitem__)
    node = graph.nodes[index]
    if gains[index] < _SUDDEN_GAIN:
        nodes: list[int] = []
        cause = Cause(
            "drift", f"Rounding adds up through the model until it ruins {listing(outputs)}"
        )
    else:
        nodes = [index]
        name = "cancellation" if node.op_type in _SUMS else "amplification"
        cause = Cause(name, f"{node.name} magnifies rounding {gains[index]:.0f} times, by {name}")
    finding = Finding(
        "precision",
        proven=False,
        nodes=node_infos(trial, nodes),
        first_bad_tensor=graph.writes[index][0] if nodes else None,
        summary=f"{cause.message}.",
        cause=cause.name,
        message=cause.message,
        affected_outputs=tuple(outputs),
        output_errors=measurements({name: before[name] for name in outputs}),
        evidence=(
            Evidence(
                "reference_shows_it", True, "the reference moves as far when it rounds likewise"
            ),
            Evidence("float32_cures", True, "with the whole model in FP32, the outputs agree"),
        ),
        next_step="`bisect-trt fix` finds which nodes to keep in FP32.",
    )
    return Fault(finding, trial, nodes=frozenset(nodes), observation=observation)


def _underflows(trial: Trial) -> list[Cause]:
    graph = trial.graph
    causes = []
    for index, dtype in trial.expected.formats.items():
        smallest = float(ml_dtypes.finfo(dtype).smallest_normal)
        names = (*graph.reads[index], *graph.writes[index])
        values = {**_constants(trial, names), **trial.expected.values(names)}
        for name, value in values.items():
            tiny = (
                np.abs(value[(value != 0) & (np.abs(value) < smallest / 16)])
                if is_float(value.dtype)
                else np.empty(0)
            )
            if tiny.size * 100 > value.size:
                verb = "falls to" if name in graph.writes[index] else "reads values of"
                limit = f"{_TITLES[dtype.name]} loses digits below {smallest:.2g}"
                message = f"{graph.nodes[index].name} {verb} {np.median(tiny):.2g}; {limit}"
                causes.append(Cause("underflow", message))
    return causes


def _constants(trial: Trial, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    graph = trial.graph
    return {
        n: read_tensor(graph.initializers[n], graph.weights_folder)
        for n in names
        if n in graph.initializers
    }
