"""Which nodes to keep in FP32. The reference alone says which ones range forces there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from bisect_trt.diagnose import number_formats
from bisect_trt.experiment import Outcome, Status
from bisect_trt.graph.index import Graph, spread
from bisect_trt.numerics.evaluation import Question
from bisect_trt.search.prove import without_fault
from bisect_trt.search.scene import Scene

_MOST_REGIONS_TRIED_APART = 8
_RADII = (1, 2, 4, 8, 24)


def forced_by_range(scenes: Sequence[Scene]) -> set[int]:
    """The nodes that touch a value beyond their type, less those where that does no harm.

    The test is the reference held strictly to each type, not the engine: a fusion that happens to
    hide an overflow today may be gone in the next build.
    """
    touching = [number_formats.out_of_range(scene) for scene in scenes]
    kept = set().union(*touching)
    for region in _regions(scenes[0].graph, kept):
        scene = scenes[max(range(len(scenes)), key=lambda i: len(touching[i] & region))]
        if _right_when_strict(scene, kept - region):
            kept -= region
    return kept


def around(scene: Scene, nodes: Collection[int]) -> frozenset[int]:
    """These nodes, and their readers for as long as the values do not fit at either end."""
    cured = without_fault(scene, nodes, widen=True)[0]
    return cured.experiment.widened if cured else frozenset(nodes)


def ladder(graph: Graph, seeds: Collection[int]) -> Iterator[set[int]]:
    """Ever more nodes around the seeds, and at last all."""
    data = set(range(len(graph.nodes))) - graph.literals
    for radius in (0, *_RADII) if seeds else ():
        yield spread(seeds, lambda i: set(graph.neighbours(i)) - graph.derived, radius)
    yield data


def _regions(graph: Graph, nodes: set[int]) -> list[set[int]]:
    """Connected groups. A deep model repeats them, and then those alike are tried together."""
    regions, left = [], set(nodes)
    while left:
        regions.append(spread([min(left)], lambda i: nodes.intersection(graph.neighbours(i))))
        left -= regions[-1]
    if len(regions) <= _MOST_REGIONS_TRIED_APART:
        return regions
    alike: dict[frozenset[str], set[int]] = defaultdict(set)
    for region in regions:
        alike[frozenset(graph.nodes[index].op_type for index in region)] |= region
    return list(alike.values())


def _right_when_strict(scene: Scene, widened: set[int]) -> bool:
    strict = scene.but(widened=frozenset(widened)).truth.ask(scene.outputs, Question(narrow=True))
    found = scene.sighting(Outcome(Status.RAN, strict.tensors)).comparisons
    return len(found) == len(scene.outputs) and all(each.right for each in found.values())
