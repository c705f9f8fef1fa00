"""Turns nodes, tensors and engine layers into the plain records that findings hold."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from bisect_trt.core.experiment import Layer
from bisect_trt.core.findings import (
    Element,
    Finding,
    Fusion,
    Measurement,
    NodeInfo,
    TensorInfo,
    finite_or_none,
)
from bisect_trt.graph.index import clusters, spread
from bisect_trt.graph.source import scope_of, source_of
from bisect_trt.graph.types import dimensions, numpy_type, schema_of
from bisect_trt.inputs.conform import show_shape
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.distance import element_errors
from bisect_trt.numerics.rounding import is_float
from bisect_trt.numerics.symptom import WrongTensor
from bisect_trt.report.text import counted
from bisect_trt.report.text import listing as listing
from bisect_trt.trial import Trial

# For each subclass of `Fault`, what adds its own words to the part that all findings share.
Words = Mapping[type, Callable[[Any, Finding], Finding]]
LONGEST_MESSAGE = 1500
_FAMILY = 3  # Fewer names than this are shorter to read than a pattern.
_WORST_ELEMENTS = 5
_MOST_NEIGHBOURS = 14
_MOST_PLACES = 2
_LONGEST_ATTRIBUTE = 120
# ONNX gives these defaults only in its prose, since they have one entry for each axis.
_DEFAULT_FOR_EACH_AXIS = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}


def family(names: Sequence[str], among: Collection[str]) -> list[str]:
    """A pattern such as `past.*.key` stands for many names, if it fits none of the others."""
    found, others = [], set(among) - set(names)
    for group in _grouped(names, _stem):
        whole = f"{_stem(group[0])}*"
        if _stands_for(whole, group, others):
            found.append(whole)
            continue
        for kind in _grouped(group, _numberless):
            pattern = _numberless(kind[0])
            if _stands_for(pattern, kind, others):
                found.append(pattern)
            else:
                found += kind
    return found


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return list(groups.values())


def _stem(name: str) -> str:
    return re.split(r"\d", name)[0]


def _numberless(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _stands_for(pattern: str, names: Sequence[str], others: Iterable[str]) -> bool:
    """Whether the pattern fits these names and no other. Others need only match at its ends."""
    start, end = pattern.partition("*")[0], pattern.rpartition("*")[2]
    taken = any(name.startswith(start) and name.endswith(end) for name in others)
    return len(names) >= _FAMILY and bool(start) and not taken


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
            default_attributes=_default_attributes(graph.model, graph.nodes[index]),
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
        if count > _WORST_ELEMENTS:  # Sorting them all would take several times their memory.
            worst = errors >= np.partition(errors, -_WORST_ELEMENTS)[-_WORST_ELEMENTS]
            places, errors = places[worst], errors[worst]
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
    radii = (1, 2, 3) if len(core) == 1 else (1, 2)
    for radius in radii:
        wider = spread(core, step, radius)
        room = 2 * _MOST_NEIGHBOURS if radius == 1 else _MOST_NEIGHBOURS
        if len(wider) <= room:
            near = wider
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
    dtype = fact.dtype if fact else ""
    if element:
        dtype = numpy_type(element).name
    declared = dimensions(graph.types[name]) if name in graph.types else None
    return TensorInfo(name, dtype, fact.shape if fact else declared)


def _default_attributes(model: onnx.ModelProto, node: onnx.NodeProto) -> tuple[str, ...]:
    """The names of the attributes that could be left out with no change in meaning."""
    schema, names = schema_of(model, node), []
    for attribute in node.attribute:
        formal = schema.attributes.get(attribute.name) if schema else None
        if formal is None or formal.required or attribute.ref_attr_name:
            continue
        if attribute.name in _DEFAULT_FOR_EACH_AXIS:
            is_default = set(attribute.ints) == {_DEFAULT_FOR_EACH_AXIS[attribute.name]}
        elif attribute.type and attribute.type == formal.default_value.type:
            value_of = onnx.helper.get_attribute_value
            is_default = value_of(attribute) == value_of(formal.default_value)
        else:
            is_default = False
        if is_default:
            names.append(attribute.name)
    return tuple(names)


def _attribute(attribute: onnx.AttributeProto) -> str:
    if attribute.HasField("g"):
        return f"({counted(len(attribute.g.node), 'node')})"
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
