"""Sets of nodes to keep in FP32, for a fault that range analysis alone does not settle."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from bisect_trt.diagnose.prove import without_fault
from bisect_trt.graph.index import Graph, spread
from bisect_trt.trial import Trial

_RADII = (1, 2, 4, 8, 24)


def around(trial: Trial, nodes: Collection[int]) -> frozenset[int]:
    """These nodes, and their readers for as long as the values do not fit at either end."""
    cured = without_fault(trial, nodes, widen=True)[0]
    return cured.experiment.widened if cured else frozenset(nodes)


def ladder(graph: Graph, seeds: Collection[int]) -> Iterator[set[int]]:
    """Ever more nodes around the seeds, and at last all."""
    data = set(range(len(graph.nodes))) - graph.literals
    if seeds:
        for radius in (0, *_RADII):
            yield spread(seeds, lambda i: set(graph.neighbours(i)) - graph.derived, radius)
    yield data
