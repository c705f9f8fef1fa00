"""Turns nodes, tensors and engine layers into the plain records that findings hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx

from bisect_trt.diagnose.reduce.alike import Place
from bisect_trt.experiment import Layer, Shape
from bisect_trt.findings import Element, Fusion, Measurement, NodeInfo, TensorInfo, finite_or_none
from bisect_trt.graph.index import clusters, spread
from bisect_trt.graph.source import scope_of, source_of
from bisect_trt.graph.types import dimensions, numpy_type
from bisect_trt.inputs.conform import show_shape
from bisect_trt.numerics.compare import ENVELOPE_FACTOR, Comparison, State
from bisect_trt.numerics.distance import element_errors
from bisect_trt.numerics.rounding import is_float
from bisect_trt.numerics.symptom import WrongTensor
from bisect_trt.trial.trial import Trial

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


def pattern_in_places(trial: Trial, places: Sequence[Place]) -> tuple[str, str] | None:
    """The operators of a fault that has several places, and how many these are and where."""
    if len(places) < 2:
        return None
    nodes = trial.graph.nodes
    operators = [nodes[index].op_type for index in places[0].order]
    if len(operators) > 4:
        operators[1:-1] = ["..."]
    names = [nodes[index].name for index in sorted(min(place.order) for place in places)]
    where = f"at {listing(names)}" if len(names) <= 4 else f"from {names[0]} to {names[-1]}"
    return " + ".join(operators), f"in {len(places)} places, {where}"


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


def wrong_mask(wrong: WrongTensor) -> np.ndarray:
    if not is_float(wrong.expected.dtype):
        return np.asarray(wrong.expected != wrong.actual)
    errors = np.abs(element_errors(wrong.expected, wrong.actual))
    threshold = min(3 * ENVELOPE_FACTOR * wrong.comparison.noise, errors.max() / 2)
    return (errors > threshold).reshape(wrong.expected.shape)


def worst_elements(wrong: WrongTensor) -> tuple[int | None, tuple[Element, ...]]:
    """How many elements are wrong, and the worst of them."""
    expected, actual = wrong.expected, wrong.actual
    if wrong.comparison.state is State.SHAPE:
        shapes = (f"shape {show_shape(array.shape)}" for array in (expected, actual))
        return None, (Element((), *shapes),)
    places = np.flatnonzero(wrong_mask(wrong))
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


def path_to(trial: Trial, start: Collection[str], output: str, most: int = 6) -> list[str]:
    """A few tensors, evenly spaced, on one path from `start` to the output."""
    graph = trial.graph
    sources = {graph.producer[name] for name in start}
    below = graph.descendants(sources)
    path = [output]
    while (index := graph.producer.get(path[-1])) in below and index not in sources:
        earlier = [n for n in graph.reads[index] if graph.producer.get(n) in below]
        path.append(max(earlier, key=lambda n: (graph.can_mark(n), graph.producer[n])))
    path = [name for name in reversed(path) if graph.can_mark(name) or name == output]
    last = len(path) - 1
    return list(dict.fromkeys(path[math.ceil(last * k / (most - 1))] for k in range(most)))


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
