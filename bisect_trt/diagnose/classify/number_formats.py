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
from bisect_trt.diagnose.record import Case, Casebook
from bisect_trt.diagnose.reduce.isolate import Cut
from bisect_trt.experiment import Outcome, Status
from bisect_trt.findings import Evidence, Finding
from bisect_trt.graph.weights import read_tensor
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.rounding import is_float, largest_finite, largest_magnitude, overflows_from
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial.trial import Scene, Sighting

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
    scene = cut.scene
    if not scene.truth.low_precision:
        return None
    held = scene.truth.held_strictly(frozenset())
    narrow, symptom = scene.sighting(Outcome(Status.RAN, held)), cut.sighting.symptom
    # An engine that also accumulates in 16 bits overflows in more elements than the reference.
    both_overflow = any(
        narrow.comparisons[name].state is wrong.comparison.state is State.NON_FINITE
        for name, wrong in symptom.wrong.items()
    )
    if not both_overflow and narrow.match(symptom) is not Match.SAME:
        return _overflow_inside(cut)
    # A cut's outputs keep their type, so widening inside it cannot cure an overflow there.
    if not cured_by_float32 and not (both_overflow and overflows(scene)):
        widened = scene.observe(widened=scene.nodes)
        if widened.outcome.failed or widened.symptom:
            return None
    causes = (*overflows(scene), *clamped_constants(scene), *_underflows(scene))
    first = scene.graph.nodes[min(cut.part.nodes)].name
    return (
        causes[0] if causes else Cause("rounding", f"{first} needs more digits than its type has")
    )


def _overflow_inside(cut: Cut) -> Cause | None:
    """The reference computes each node in FP32, so only the engine can show this."""
    scene, index = cut.scene, min(cut.part.nodes)
    if len(cut.part.nodes) > 1 or not (divisors := scaled_into_range(scene, cut.sighting, index)):
        return None
    if not is_right(scene.observe(widened=scene.nodes)):
        return None
    dtype = scene.truth.formats[index]
    smaller = listing(f"{name} divided by {divisor}" for name, divisor in divisors.items())
    message = (
        f"A value inside {scene.graph.nodes[index].name} passes {largest_finite(dtype):.5g}, "
        f"where {_TITLES[dtype.name]} ends: it is right in FP32, and with {smaller}"
    )
    return Cause("overflow", message, index)


def overflows(scene: Scene) -> list[Cause]:
    """Where, on this input, a value first exceeds the type that the candidate holds it in."""
    graph = scene.graph
    over: set[str] = set()
    causes = []
    for index, dtype in scene.truth.formats.items():
        limit, end = largest_finite(dtype), overflows_from(dtype)
        read, made = (
            [name for name in names if scene.truth.peak(name) >= end]
            for names in (graph.reads[index], graph.writes[index])
        )
        # A mask value such as -3.4e38 is clamped, and stays a mask.
        inherited = any(name in over or graph.is_derived(name) for name in read)
        given = [name for name in read if name in graph.inputs]
        over.update(made, given)
        if (given or made) and not inherited and index not in graph.derived:
            subject = f"The input {given[0]}" if given else graph.nodes[index].name
            reaches = f"{subject} reaches {scene.truth.peak((given or made)[0]):.3g}"
            causes.append(
                Cause("overflow", f"{reaches}; {_TITLES[dtype.name]} ends at {limit:.5g}", index)
            )
    masks = [cause for cause in causes if _may_apply_a_mask(scene, cause.node)]
    return [cause for cause in causes if cause not in masks] + _harmful(scene, masks)


def _may_apply_a_mask(scene: Scene, index: int) -> bool:
    """It reads a value that is at the end of the range already, as a mask is on purpose."""
    names = scene.graph.reads[index]
    weights = (value for value in _constants(scene, names).values() if is_float(value.dtype))
    peak = max((*map(scene.truth.peak, names), *map(largest_magnitude, weights)))
    return peak > largest_finite(scene.truth.formats[index]) / 2


def _harmful(scene: Scene, causes: list[Cause]) -> list[Cause]:
    """Those that spoil an output when they alone are held to their type."""
    groups = defaultdict(set)
    for cause in causes:
        alike = len(causes) > _MOST_TRIED_APART and scene.graph.nodes[cause.node].op_type
        groups[alike or cause.node].add(cause.node)
    harmless: set[int] = set()
    for nodes in groups.values():
        held = scene.truth.held_strictly(scene.nodes - nodes)
        found = scene.truth.judge(held).values()
        if len(found) == len(scene.outputs) and not any(
            each.wrong or math.isinf(each.error) for each in found
        ):
            harmless |= nodes
    return [cause for cause in causes if cause.node not in harmless]


def clamped_constants(scene: Scene) -> list[Cause]:
    graph = scene.graph
    return [
        Cause(
            "clamped constant",
            f"{graph.nodes[index].name} reads a constant of {scene.truth.peak(name):.3g}, which "
            f"{_TITLES[dtype.name]} clamps to {largest_finite(dtype):.5g}",
        )
        for index, dtype in scene.truth.formats.items()
        for name in graph.reads[index]
        if name in graph.initializers or graph.producer.get(name) in graph.literals
        if scene.truth.peak(name) > largest_finite(dtype)
    ]


def out_of_range(scene: Scene) -> set[int]:
    """The nodes that read or write a value which is too large for the type that they work in."""
    graph = scene.graph
    return {
        index
        for index, dtype in scene.truth.formats.items()
        for name in (*graph.reads[index], *graph.writes[index])
        if scene.truth.peak(name) >= overflows_from(dtype)
    }


def warn_of_ranges(scene: Scene, book: Casebook) -> None:
    """Needs only the reference, so it also works with no GPU."""
    if not scene.truth.low_precision:
        return
    if found := overflows(scene):
        names = listing(scene.graph.nodes[cause.node].name for cause in found)
        more = f" {len(found)} nodes overflow in all: {names}." if len(found) > 1 else ""
        hidden = " This engine hides it, but another build or an extra output may not."
        book.warn(f"{found[0].message}.{more}{'' if scene.lab.engine.cannot_run else hidden}")
    if scene.experiment.config.precision and (found := clamped_constants(scene)):
        more = f" ({len(found)} nodes in all)" if len(found) > 1 else ""
        book.warn(f"{found[0].message}{more}.")


def ruined(comparisons: Mapping[str, Comparison]) -> list[str]:
    """The outputs that are no fault of the engine's, and still too far off to be of use."""
    return [
        name
        for name, found in comparisons.items()
        if found.state is State.UNJUDGED or (found.right and found.error > _RUINOUS_ERROR)
    ]


def loss_of_digits(scene: Scene, sighting: Sighting, outputs: list[str]) -> Case | None:
    """For outputs that rounding alone ruins: the node that magnifies it, if there is one."""
    if not scene.truth.low_precision:
        return None
    widened = scene.observe(widened=scene.nodes)
    before, after = sighting.comparisons, widened.comparisons
    if not all(
        n in after and after[n].right and after[n].error < before[n].error / 4 for n in outputs
    ):
        return None

    graph = scene.graph
    facts = scene.truth.ask(outputs, Question(trials=3, ranges=True)).facts
    final = min(before[name].noise for name in outputs)
    gains = {}
    for index in graph.ancestors(outputs, scene.given) - graph.derived:
        made, read = (
            max((facts[name].noise for name in names if name in facts), default=0.0)
            for names in (graph.writes[index], graph.reads[index])
        )
        one_rounding = 0.5 * 2.0 ** -scene.truth.bits(graph.writes[index][0])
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
        nodes=node_infos(scene, nodes),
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
    return Case(finding, scene, nodes=frozenset(nodes), sighting=sighting)


def _underflows(scene: Scene) -> list[Cause]:
    graph = scene.graph
    causes = []
    for index, dtype in scene.truth.formats.items():
        smallest = float(ml_dtypes.finfo(dtype).smallest_normal)
        names = (*graph.reads[index], *graph.writes[index])
        values = {**_constants(scene, names), **scene.truth.values(names)}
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


def _constants(scene: Scene, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    graph = scene.graph
    return {
        n: read_tensor(graph.initializers[n], graph.weights_folder)
        for n in names
        if n in graph.initializers
    }
