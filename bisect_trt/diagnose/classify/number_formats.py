"""Tells the limits of FP16 and BF16 from a fault of the engine."""

from __future__ import annotations

import math
from collections import defaultdict

import ml_dtypes
import numpy as np

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.classify.inner_range import is_right, scaled_into_range
from bisect_trt.diagnose.explain import causes as words
from bisect_trt.diagnose.fault import Cause
from bisect_trt.diagnose.reduce.isolate import Cut
from bisect_trt.graph.types import LOW_FLOATS, numpy_type
from bisect_trt.graph.weights import read_tensor
from bisect_trt.numerics.compare import State
from bisect_trt.numerics.rounding import is_float, largest_finite, largest_magnitude, overflows_from
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial import Trial

_MOST_TRIED_APART = 8  # Each try is a pass of the reference.


def cause_of(cut: Cut, *, cured_by_float32: bool) -> Cause | None:
    """The limit of a 16-bit type that makes the cut wrong, if that is shown and FP32 cures it."""
    trial = cut.trial
    if not trial.expected.low_precision:
        return None
    if unfit := _unfit_output(cut):
        return unfit
    held = trial.expected.in_own_types(frozenset())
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
    causes = (*overflows(trial), *clamped_constants(trial), *underflows(trial))
    return causes[0] if causes else Cause("rounding", min(cut.part.nodes))


def _unfit_output(cut: Cut) -> Cause | None:
    """A node that was widened before it was cut out still gives its result in the model's type."""
    graph, expected = cut.trial.graph, cut.trial.expected
    for name in cut.observation.symptom.wrong:
        index, element = graph.producer[name], graph.element_type(name)
        if index in cut.trial.experiment.widened and element in LOW_FLOATS:
            if expected.peak(name) >= overflows_from(numpy_type(element)):
                return Cause("overflow", index, expected.peak(name), numpy_type(element), name)
    return None


def _overflow_inside(cut: Cut) -> Cause | None:
    """The reference computes each node in FP32, so only the engine can show this."""
    trial, index = cut.trial, min(cut.part.nodes)
    if len(cut.part.nodes) > 1 or not (
        divisors := scaled_into_range(trial, cut.observation, index)
    ):
        return None
    if not is_right(trial.observe(widened=trial.nodes)):
        return None
    return Cause("overflow", index, 0, trial.expected.formats[index], "", tuple(divisors.items()))


def overflows(trial: Trial) -> list[Cause]:
    """Where, on this input, a value first exceeds the type that the candidate holds it in."""
    graph = trial.graph
    over: set[str] = set()
    causes = []
    for index, dtype in trial.expected.formats.items():
        end = overflows_from(dtype)
        read, made = (
            [name for name in names if trial.expected.peak(name) >= end]
            for names in (graph.reads[index], graph.writes[index])
        )
        # A mask value such as -3.4e38 is clamped, and stays a mask.
        inherited = any(name in over or graph.is_derived(name) for name in read)
        given = [name for name in read if name in graph.inputs]
        over.update(made, given)
        if (given or made) and not inherited and index not in graph.derived:
            name = (given or made)[0]
            causes.append(Cause("overflow", index, trial.expected.peak(name), dtype, name))
    masks = [cause for cause in causes if _may_apply_a_mask(trial, cause.node)]
    return [cause for cause in causes if cause not in masks] + _harmful(trial, masks)


def _may_apply_a_mask(trial: Trial, index: int) -> bool:
    """It reads a value that is at the end of the range already, as a mask is on purpose."""
    names = trial.graph.reads[index]
    weights = (value for value in _constants(trial, names).values() if is_float(value.dtype))
    peak = max((*map(trial.expected.peak, names), *map(largest_magnitude, weights)))
    return peak > largest_finite(trial.expected.formats[index]) / 2


def _harmful(trial: Trial, causes: list[Cause]) -> list[Cause]:
    """The overflows that spoil an output when only their nodes are held to their type."""
    groups = defaultdict(set)
    for cause in causes:
        alike = len(causes) > _MOST_TRIED_APART and trial.graph.nodes[cause.node].op_type
        groups[alike or cause.node].add(cause.node)
    harmless: set[int] = set()
    for nodes in groups.values():
        held = trial.expected.in_own_types(trial.nodes - nodes)
        found = trial.expected.judge(held).values()
        if len(found) == len(trial.outputs) and not any(
            each.wrong or math.isinf(each.error) for each in found
        ):
            harmless |= nodes
    return [cause for cause in causes if cause.node not in harmless]


def clamped_constants(trial: Trial) -> list[Cause]:
    graph = trial.graph
    return [
        Cause("clamped constant", index, trial.expected.peak(name), dtype)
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


def cautions(trial: Trial) -> tuple[str, ...]:
    """Values beyond their type. This needs only the reference, so it also works with no GPU."""
    said = []
    if found := overflows(trial):
        said.append(words.hidden_overflows(trial, found))
    if trial.experiment.config.precision and (found := clamped_constants(trial)):
        said.append(words.clamped_constants(trial, found))
    return tuple(said)


def underflows(trial: Trial) -> list[Cause]:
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
                causes.append(Cause("underflow", index, float(np.median(tiny)), dtype, name))
    return causes


def _constants(trial: Trial, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    graph = trial.graph
    return {
        n: read_tensor(graph.initializers[n], graph.weights_folder)
        for n in names
        if n in graph.initializers
    }
