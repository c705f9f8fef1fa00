"""Keeps a margin between the values that the samples reach and the end of FP16's range."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bisect_trt.conversion.guards import BOUNDS, guarded, masked_tensors
from bisect_trt.conversion.kept import Kept, Reason, in_float32, with_float32_sums
from bisect_trt.conversion.scaling import STREAM_LINKS, divisors_for
from bisect_trt.conversion.scores import large_scores
from bisect_trt.graph.index import Graph, clusters
from bisect_trt.graph.precision import Divisors
from bisect_trt.graph.types import LOW_FLOATS
from bisect_trt.numerics.evaluation import Fact
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.numerics.rounding import largest_finite

Peak = Callable[[str], float]  # A tensor's largest finite magnitude, over all inputs.
Formats = Mapping[int, np.dtype]  # The nodes that compute in a 16-bit type.


@dataclass(frozen=True)
class RangeUse:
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
    reach = _along_sums(graph, peak, exempt)
    wide, summed, scaled = [], [], {}
    for index, dtype in formats.items():
        node, end = graph.nodes[index], largest_finite(dtype)
        names = [n for n in (*graph.reads[index], *graph.writes[index]) if n not in exempt]
        near = {n for n in names if not _is_stored(graph, n) and reach(n) * margin > end}
        if node.op_type not in BOUNDS:  # A bound beyond the range does the same once it is clamped.
            near |= {name for name in names if peak(name) > end}
        if not near:
            continue
        excess = {name: reach(name) * margin / end for name in near}
        if dtype == np.float16 and (divisors := divisors_for(graph, index, excess)):
            scaled[node.name] = divisors
        elif node.op_type in PRODUCTS and near.isdisjoint(graph.reads[index]):
            summed.append(node.name)
        else:
            wide.append(node.name)
    kept |= in_float32(wide, Reason.RANGE) | with_float32_sums(summed, Reason.RANGE)
    return kept | Kept(scaled=scaled) | large_scores(graph, formats, peak, exempt)


def nearest_limit(
    graph: Graph, formats: Formats, peak: Peak, kept: Kept | None = None
) -> RangeUse | None:
    """Of the tensors that depend on the input, and that have 16 bits once `kept` is applied."""
    exempt, kept = _exempt(graph), kept or Kept()
    readings = []
    for index, dtype in formats.items():
        node = graph.nodes[index].name
        if node in kept.wide:
            continue
        divisors = kept.scaled.get(node, Divisors())
        read = (name for name in graph.reads[index] if not _is_stored(graph, name))
        peaks = {name: peak(name) / divisors.data for name in read}
        if node not in kept.summed:
            peaks |= {name: peak(name) / divisors.result for name in graph.writes[index]}
        readings += [
            RangeUse(name, value, dtype)
            for name, value in peaks.items()
            if name not in exempt and 0 < value < math.inf
        ]
    return max(readings, key=lambda reading: reading.share, default=None)


def _along_sums(graph: Graph, peak: Peak, exempt: Collection[str]) -> Peak:
    """Gives every tensor of a residual stream, and every product that adds to it, its highest peak.

    One token can make a block write a hundred times its usual values there, which no margin covers.
    A model that does so in one block on the samples may do so in any other.
    """

    def joins(name: str) -> bool:
        if name in exempt or name not in graph.producer or graph.is_derived(name):
            return False
        op_type = graph.nodes[graph.producer[name]].op_type
        return op_type in STREAM_LINKS or op_type in PRODUCTS

    def linked(index: int) -> Iterator[int]:
        if graph.nodes[index].op_type in STREAM_LINKS:
            yield from (graph.producer[name] for name in graph.reads[index] if joins(name))
        yield from (i for i in graph.readers(index) if graph.nodes[i].op_type in STREAM_LINKS)

    highest: dict[str, float] = {}
    for stream in clusters(
        (graph.producer[name] for name in graph.producer if joins(name)), linked
    ):
        names = graph.written_by(stream)
        highest.update(dict.fromkeys(names, max(map(peak, names))))
    return lambda name: highest[name] if name in highest else peak(name)


def _exempt(graph: Graph) -> set[str]:
    """Masks have a rule of their own, and no change can widen the model's interface."""
    ends = (*graph.inputs, *graph.outputs)
    return masked_tensors(graph) | {n for n in ends if graph.element_type(n) in LOW_FLOATS}


def _is_stored(graph: Graph, name: str) -> bool:
    return name in graph.initializers or graph.producer.get(name) in graph.literals
