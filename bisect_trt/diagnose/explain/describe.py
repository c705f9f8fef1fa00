"""Turns nodes, tensors and engine layers into the plain records that findings hold."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from bisect_trt.experiment import Layer, Shape
from bisect_trt.findings import (
    Element,
    Evidence,
    Finding,
    Fusion,
    Measurement,
    NodeInfo,
    TensorInfo,
    finite_or_none,
)
from bisect_trt.graph.index import clusters, spread
from bisect_trt.graph.source import scope_of, source_of
from bisect_trt.graph.types import dimensions, numpy_type
from bisect_trt.inputs.conform import show_shape
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.distance import element_errors
from bisect_trt.numerics.rounding import is_float
from bisect_trt.numerics.symptom import WrongTensor
from bisect_trt.trial import Trial

# For each subclass of `Fault`, what adds its own words to the part that all findings share.
Words = Mapping[type, Callable[[Any, Finding], Finding]]
ENGINES_AGREE = Evidence("engines_agree", True, "the candidate matches the reference")
LONGEST_MESSAGE = 1500
_WORST_ELEMENTS = 5
_MOST_NEIGHBOURS = 14
_MOST_PLACES = 2
_LONGEST_ATTRIBUTE = 120


def listing(names: Iterable[str], most: int = 4) -> str:
    items = list(names)
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def show_shapes(shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name}:{show_shape(shape)}" for name, shape in shapes.items())


def show_feeds(feeds: Mapping[str, np.ndarray]) -> str:
    return show_shapes({name: value.shape for name, value in feeds.items()})


def node_infos(
    trial: Trial, core: Collection[int], support: Collection[int] = ()
) -> tuple[NodeInfo, ...]:
    graph = trial.graph
    others = set(support) - set(core) - graph.literals
    return tuple(
        NodeInfo(
            name=graph.nodes[index].name,
            op_type=graph.nodes[index].op_type,
            index=graph.file_index[index],
            attributes={a.name: _attribute(a) for a in graph.nodes[index].attribute},
            inputs=tuple(_tensor(trial, name) for name in graph.reads[index]),
            outputs=tuple(_tensor(trial, name) for name in graph.writes[index]),
            scope=scope_of(graph.nodes[index]),
            source=source_of(graph.nodes[index]),
            supporting=index in others,
        )
        for index in (*sorted(core), *sorted(others))
    )


def measurements(comparisons: Mapping[str, Comparison]) -> tuple[Measurement, ...]:
    return tuple(
        Measurement(
            name, found.state.value, finite_or_none(found.error), finite_or_none(found.noise)
        )
        for name, found in comparisons.items()
    )


def not_right(rows: Iterable[Measurement], failed: Collection[str]) -> tuple[Measurement, ...]:
    """An output that a finding is about has failed, even if rounding explains its error."""
    return tuple(
        replace(row, state="values") if row.tensor in failed and row.state == "right" else row
        for row in rows
    )


def with_elements(finding: Finding, tensor: str, wrong: WrongTensor | None) -> Finding:
    count, worst = worst_elements(wrong) if wrong else (None, ())
    return replace(finding, first_bad_tensor=tensor, wrong_elements=count, worst_elements=worst)


@functools.lru_cache(1)  # A finding is worded again at each change.
def worst_elements(wrong: WrongTensor) -> tuple[int | None, tuple[Element, ...]]:
    """How many elements are wrong, and the worst of them."""
    expected, actual = wrong.expected, wrong.actual
    if wrong.comparison.state is State.SHAPE:
        shapes = (f"shape {show_shape(array.shape)}" for array in (expected, actual))
        return None, (Element((), *shapes),)
    places = np.flatnonzero(wrong.mask)
    count = places.size
    if is_float(expected.dtype):
        errors = np.abs(element_errors(expected, actual)[places])
        places = places[np.argsort(-errors, kind="stable")]
    return count, tuple(
        Element(
            tuple(int(i) for i in np.unravel_index(place, expected.shape)),
            _number(expected.flat[place]),
            _number(actual.flat[place]),
        )
        for place in places[:_WORST_ELEMENTS]
    )


def neighbourhood(trial: Trial, culprits: Collection[int]) -> set[int]:
    """The culprits, and as many rings of nodes around them as a picture has room for.

    Of one fault in many places, only the first place.
    """
    graph, data = trial.graph, trial.nodes - trial.graph.derived

    def step(index: int) -> frozenset[int]:
        return data.intersection(graph.neighbours(index))

    groups = clusters(culprits, lambda index: spread([index], step, 2))
    places = list(itertools.islice(groups, _MOST_PLACES + 1))
    core = sorted(places[0] if len(places) > _MOST_PLACES else culprits)[:_MOST_NEIGHBOURS]
    near = set(core)
    for radius in (1, 2, 3)[: 3 if len(core) == 1 else 2]:
        wider = spread(core, step, radius)
        near = wider if len(wider) <= _MOST_NEIGHBOURS * (1 + (radius == 1)) else near
    return near


def fusion_around(
    title: str, layers: Sequence[Layer], names: Collection[str]
) -> tuple[Fusion, ...]:
    touching = [layer for layer in layers if not set(layer.nodes).isdisjoint(names)]
    if not touching:
        return ()
    groups = tuple(tuple(dict.fromkeys(layer.nodes)) for layer in touching)
    return (Fusion(title, groups, tuple(layer.name for layer in touching)),)


def _tensor(trial: Trial, name: str) -> TensorInfo:
    graph, fact = trial.graph, trial.expected.facts.get(name)
    element = graph.element_type(name)
    dtype = numpy_type(element).name if element else fact.dtype if fact else ""
    declared = dimensions(graph.types[name]) if name in graph.types else None
    return TensorInfo(name, dtype, fact.shape if fact else declared)


def _attribute(attribute: onnx.AttributeProto) -> str:
    if attribute.HasField("g"):
        return f"({len(attribute.g.node)} nodes)"
    if attribute.HasField("t"):
        return f"(tensor {show_shape(tuple(attribute.t.dims))})"
    if attribute.type == onnx.AttributeProto.UNDEFINED or attribute.ref_attr_name:
        return "?"
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return (f"{value:g}" if isinstance(value, float) else str(value))[:_LONGEST_ATTRIBUTE]


def _number(value: object) -> str:
    return f"{float(value):.6g}" if is_float(np.asarray(value).dtype) else str(value)  # type: ignore[arg-type]
