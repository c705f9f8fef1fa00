"""Gathers what the HTML report draws, in a form small enough to keep in the findings."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from bisect_trt.core.findings import Finding, HeatMap, Picture, Point
from bisect_trt.diagnose.classify.wrong_values import WrongValues
from bisect_trt.diagnose.explain import describe
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.record import Record
from bisect_trt.graph.types import opset_of
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.distance import element_errors
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.rounding import convert, is_float
from bisect_trt.numerics.symptom import WrongTensor
from bisect_trt.trial import Trial

_MOST_POINTS = 160
_MOST_ELEMENTS = 1 << 26
_MOST_CELLS_A_SIDE = 32
_SAMPLED_VALUES = 300
_WORST_VALUES = 40
_ILLUSTRATED = 4


def illustrate(record: Record, *, thorough: bool) -> None:
    """`thorough` spends reference passes on the tensors that no experiment looked at."""
    if thorough and record.faults:
        record.step("pictures")  # This saves the verdict, in case a limit ends the work.
    for fault in record.faults[:_ILLUSTRATED]:
        picture = _picture(fault, record.finding(fault), thorough=thorough)
        record.keep(dataclasses.replace(fault, picture=picture))


def _wrong_in_cut(fault: Fault) -> Mapping[str, WrongTensor]:
    cut = fault.isolated if isinstance(fault, WrongValues) else None
    return cut.observation.symptom.wrong if cut else {}


def _picture(fault: Fault, finding: Finding, *, thorough: bool) -> Picture:
    trial, graph = fault.trial, fault.trial.graph
    near = describe.neighbourhood(trial, fault.nodes)
    nodes = describe.node_infos(trial, near)
    layers = finding.fusion
    if len(layers) < 2 and fault.observation is not None:
        names = {node.name for node in nodes}
        layers = describe.fusion_around("your engine", fault.observation.outcome.layers, names)
    picture = Picture(nodes, layers, opset=opset_of(graph.model))
    if fault.observation is None or not fault.observation.comparisons:
        return picture

    points = _points(fault, graph.written_by(near), thorough=thorough or trial.expected.cheap)
    picture = dataclasses.replace(picture, points=points)
    wrong = {**fault.observation.symptom.wrong, **_wrong_in_cut(fault)}
    name = finding.first_bad_tensor if finding.first_bad_tensor in wrong else next(iter(wrong), "")
    if (
        not name
        or wrong[name].comparison.state is State.SHAPE
        or wrong[name].expected.dtype == object
    ):
        return picture
    errors = _errors(wrong[name])
    return dataclasses.replace(
        picture, tensor=name, heat=_heat_maps(errors), values=_values(wrong[name], errors)
    )


def _points(fault: Fault, wanted: Sequence[str], *, thorough: bool) -> tuple[Point, ...]:
    assert fault.observation is not None
    trial, graph, facts = fault.trial, fault.trial.graph, fault.trial.expected.facts
    measured = {**fault.marked, **fault.observation.comparisons}
    measured.update((name, wrong.comparison) for name, wrong in _wrong_in_cut(fault).items())
    usable = [
        name
        for name in graph.written_by(graph.ancestors(trial.outputs, trial.given))
        if name in facts and graph.can_mark(name) and (thorough or name in measured)
    ]
    always = {*wanted, *trial.outputs, *_wrong_in_cut(fault)}
    seen = [name for name in usable if name in measured]
    always.update(
        seen[:: len(seen) // _MOST_POINTS + 1], usable[:: len(usable) // _MOST_POINTS + 1]
    )
    names = [name for name in usable if name in always]

    noise = {name: found.noise for name, found in measured.items()}
    carried: dict[str, Comparison] = {}
    if thorough:
        sampled = _within_budget(trial, names)
        envelopes = trial.expected.ask(sampled, Question(rounded_runs=2)).envelopes
        # Judged with no envelope, a tensor's noise is one rounding, which would dent the band.
        noise = {n: size for n, size in noise.items() if size > 2.0 ** -trial.expected.bits(n)}
        for name, envelope in envelopes.items():
            noise[name] = max(envelope.bulk, measured[name].noise if name in measured else 0)
        carried = _carried(fault, [name for name in sampled if name not in measured], noise)
        names = [name for name in names if name in noise or name in measured]

    def point(name: str) -> Point:
        found = measured.get(name) or carried.get(name)
        return Point(
            name,
            graph.producer[name],
            found.state.value if found else "",
            _short(found.error) if found else None,
            _short(noise.get(name, 0.0)) or None,
            name in carried,
        )

    return tuple(map(point, names))


def _within_budget(trial: Trial, names: list[str]) -> list[str]:
    size = sum(math.prod(trial.expected.facts[name].shape) for name in names)
    return names[:: size // _MOST_ELEMENTS + 1]


def _carried(fault: Fault, names: Sequence[str], noise: dict[str, float]) -> dict[str, Comparison]:
    """What the reference makes of the culprit's wrong values, further down."""
    trial, graph = fault.trial, fault.trial.graph
    blamed = fault.proof.wrong_values if isinstance(fault, WrongValues) else {}
    below = graph.descendants(graph.producer[name] for name in blamed if name in graph.producer)
    names = [name for name in names if graph.producer[name] in below]
    if not names:
        return {}
    actual = trial.replay(blamed, names).tensors
    expected = trial.expected.values(name for name in names if name in actual)
    return {
        name: trial.expected.between(name, value, actual[name], noise.get(name, 0.0))
        for name, value in expected.items()
    }


def _errors(wrong: WrongTensor) -> np.ndarray:
    if not is_float(wrong.expected.dtype):
        return np.asarray(wrong.expected != wrong.actual, np.float32)
    return np.abs(element_errors(wrong.expected, wrong.actual)).reshape(wrong.expected.shape)


def _heat_maps(errors: np.ndarray) -> tuple[HeatMap, ...]:
    """The first two axes, and then the last two: batch by channel, and position."""
    if not errors.size:
        return ()
    errors = np.atleast_2d(errors)
    pairs = dict.fromkeys([(0, 1), (errors.ndim - 2, errors.ndim - 1)])
    maps = []
    for axes in pairs:
        plane = errors.max(tuple(axis for axis in range(errors.ndim) if axis not in axes))
        sizes = plane.shape
        for axis, size in enumerate(sizes):
            step = -(-size // _MOST_CELLS_A_SIDE)
            plane = np.maximum.reduceat(plane, np.arange(0, size, step), axis)
        maps.append(HeatMap(axes, sizes, tuple(tuple(map(_short, row)) for row in plane)))
    return tuple(maps)


def _values(wrong: WrongTensor, errors: np.ndarray) -> tuple[tuple[float | None, ...], ...]:
    flat = errors.reshape(-1)
    worst = np.argpartition(-flat, min(_WORST_VALUES, flat.size - 1))[:_WORST_VALUES]
    sample = np.random.default_rng(0).choice(
        flat.size, min(flat.size, _SAMPLED_VALUES), replace=False
    )
    places = np.union1d(worst, sample)
    pairs = (
        convert(a.reshape(-1)[places].real, np.float64) for a in (wrong.expected, wrong.actual)
    )
    return tuple((_short(a, 4), _short(b, 4)) for a, b in zip(*pairs, strict=True))


def _short(value: float, digits: int = 2) -> float | None:
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None
