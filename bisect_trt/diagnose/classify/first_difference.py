"""The first part of an export that differs from the framework, and what may be baked into it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from bisect_trt.diagnose.classify.export import ExportDiffers
from bisect_trt.diagnose.locate.export_search import ExportSearch
from bisect_trt.diagnose.locate.framework import FrameworkValues, ValueMismatch
from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import read_tensor
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.recorded import INPUT
from bisect_trt.numerics.symptom import WrongTensor

_FEW_VALUES = 8  # Of a constant or an input that may hold lengths or positions.
# Operands from this position on hold axes or steps, which equal a small size only by chance.
_AXES_FROM = {"Slice": 3, "Squeeze": 1, "Unsqueeze": 1, "CumSum": 1, "Pad": 3}


@dataclass(frozen=True)
class Trait:
    """One number of a sample: a size of an input, or else a value in it."""

    input: str
    axis: int | None = None
    position: int = 0


@dataclass(frozen=True)
class BakedIn:
    """A constant that equals a trait of a sample that agrees, and not of one that differs."""

    node: int
    trait: Trait
    value: float
    sample: Sample


@dataclass(frozen=True, eq=False, kw_only=True)
class FirstDifference(ExportDiffers):
    """It has no nodes if the export lacks a step."""

    at: ValueMismatch
    wrong: WrongTensor
    baked: BakedIn | None = None
    dropped_inputs: tuple[str, ...] = ()  # The samples differ in them, and the model lacks them.

    @property
    def wrong_alone(self) -> bool:
        """It is still wrong on the framework's own values before it."""
        return self.wrong.comparison.wrong


def first_difference(
    values: FrameworkValues, search: ExportSearch, at: ValueMismatch, outputs: ExportDiffers
) -> FirstDifference:
    """`outputs` is what the outputs alone have shown. This takes its place."""
    trial, value = values.trial, values.values[at.key]
    is_missing = at.tensor in values.agreeing and at.tensor != at.key
    is_missing |= at.tensor in trial.graph.inputs
    if is_missing:
        expected, nodes = trial.expected, frozenset[int]()
        found = expected.judge({at.tensor: value})[at.tensor]
    else:
        stretches = values.stretches(at)
        assert stretches.expected is not None
        expected, found = stretches.expected, stretches.ends[at.tensor]
        nodes = search.nodes_before(at.tensor, found.error)
    own = expected.values([at.tensor]).get(at.tensor, value)
    changed = list(_changed_traits(outputs))
    return FirstDifference(
        trial,
        "export",
        nodes,
        proven=at.certain and found.wrong,
        observation=outputs.observation,
        engine_ran=outputs.engine_ran,
        identity=outputs.identity,
        differing=outputs.differing,
        agreeing=outputs.agreeing,
        at=at,
        wrong=WrongTensor(value, own, found),
        baked=_baked_in(trial.graph, nodes, changed),
        dropped_inputs=tuple({t.input: 0 for t, _, _ in changed if t.input not in trial.given}),
    )


def _baked_in(
    graph: Graph, nodes: frozenset[int], changed: list[tuple[Trait, float, Sample]]
) -> BakedIn | None:
    """A constant that equals a changed trait: the largest, which is least likely chance."""
    found = [
        BakedIn(index, trait, value, sample)
        for index in sorted(nodes)
        for trait, value, sample in changed
        if value in _constants(graph, index)
    ]
    return max(found, key=lambda each: abs(each.value), default=None)


def _changed_traits(fault: ExportDiffers) -> Iterator[tuple[Trait, float, Sample]]:
    """The traits that all agreeing samples share, and that the differing sample lacks."""
    if not fault.agreeing:
        return
    first, *others = map(_traits, fault.agreeing)
    bad = _traits(fault.differing[0])
    for trait, value in first.items():
        if bad.get(trait, value) != value and all(each.get(trait) == value for each in others):
            yield trait, value, fault.agreeing[0]


def _traits(sample: Sample) -> Mapping[Trait, float]:
    dropped = {k.removeprefix(INPUT): v for k, v in sample.inner.items() if k.startswith(INPUT)}
    traits: dict[Trait, float] = {}
    for name, value in {**dropped, **sample.feeds}.items():
        traits.update((Trait(name, axis), size) for axis, size in enumerate(value.shape))
        if value.size <= _FEW_VALUES and value.dtype.kind in "biuf":
            traits.update((Trait(name, None, n), float(v)) for n, v in enumerate(value.flat))
    return traits


def _constants(graph: Graph, index: int) -> set[float]:
    node = graph.nodes[index]
    if node.op_type.startswith("Reduce") or _picks_a_size(graph, node):
        return set()
    numbers: set[float] = set()
    for name in node.input[: _AXES_FROM.get(node.op_type)]:
        tensor = graph.stored_tensor(name)
        if tensor is not None and math.prod(tensor.dims) <= _FEW_VALUES:
            value = read_tensor(tensor, graph.weights_folder)
            if value.dtype.kind in "iuf":
                numbers.update(value.astype(np.float64).flat)
    return numbers


def _picks_a_size(graph: Graph, node: onnx.NodeProto) -> bool:
    source = graph.producer.get(node.input[0]) if node.input else None
    reads_a_shape = source is not None and graph.nodes[source].op_type == "Shape"
    return reads_a_shape and node.op_type in ("Gather", "Slice")
