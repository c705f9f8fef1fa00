"""Keeps a margin between the values that the samples reach and the end of FP16's range."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from bisect_trt.conversion.guards import BOUNDS, guarded, masked_tensors
from bisect_trt.conversion.kept import Kept, Reason, in_float32, with_float32_sums
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import LOW_FLOATS
from bisect_trt.numerics.evaluation import Fact
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.numerics.rounding import largest_finite

Peak = Callable[[str], float]  # A tensor's largest finite magnitude, over all inputs.
Formats = Mapping[int, np.dtype]  # The nodes that compute in a 16-bit type.


@dataclass(frozen=True)
class Reading:
    """How near a tensor comes to the end of its type."""

    tensor: str
    peak: float
    dtype: np.dtype

    @property
    def share(self) -> float:
        return self.peak / largest_finite(self.dtype)


def protected(
    graph: Graph, formats: Formats, peak: Peak, facts: Mapping[str, Fact], margin: float
) -> Kept:
    """What a safe model keeps in FP32, of the nodes that would have a 16-bit type.

    The guards of a model that was saved in 16 bits have been rounded already, so only the margin
    applies to it.
    """
    lowered = {
        graph.nodes[index].name: dtype
        for index, dtype in formats.items()
        if not any(graph.element_type(name) in LOW_FLOATS for name in graph.writes[index])
    }
    kept = guarded(graph, next(iter(lowered.values())), facts).among(lowered) if lowered else Kept()
    exempt = _exempt(graph)
    wide, summed = [], []
    for index, dtype in formats.items():
        node, end = graph.nodes[index], largest_finite(dtype)
        names = [n for n in (*graph.reads[index], *graph.writes[index]) if n not in exempt]
        near = {n for n in names if not _is_stored(graph, n) and peak(n) * margin > end}
        if node.op_type not in BOUNDS:  # A bound beyond the range does the same once it is clamped.
            near |= {name for name in names if peak(name) > end}
        if near and node.op_type in PRODUCTS and near.isdisjoint(graph.reads[index]):
            summed.append(node.name)
        elif near:
            wide.append(node.name)
    return kept | in_float32(wide, Reason.RANGE) | with_float32_sums(summed, Reason.RANGE)


def nearest_limit(
    graph: Graph, formats: Formats, peak: Peak, summed: Collection[int] = ()
) -> Reading | None:
    """Of the tensors that depend on the input. Only the operands of `summed` have 16 bits."""
    exempt = _exempt(graph)
    readings = [
        Reading(name, peak(name), dtype)
        for index, dtype in formats.items()
        for name in (*graph.reads[index], *(() if index in summed else graph.writes[index]))
        if name not in exempt and not _is_stored(graph, name) and 0 < peak(name) < math.inf
    ]
    return max(readings, key=lambda reading: reading.share, default=None)


def _exempt(graph: Graph) -> set[str]:
    """Masks have a rule of their own, and no change can widen the model's interface."""
    ends = (*graph.inputs, *graph.outputs)
    return masked_tensors(graph) | {n for n in ends if graph.element_type(n) in LOW_FLOATS}


def _is_stored(graph: Graph, name: str) -> bool:
    return name in graph.initializers or graph.producer.get(name) in graph.literals
