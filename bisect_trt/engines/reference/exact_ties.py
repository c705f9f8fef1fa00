"""Comparisons of a tensor with its own maximum or k-th value, which no rounding can turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bisect_trt.graph.index import Graph, spread
from bisect_trt.numerics.noise import EXACT_OPS

_COMPARISONS = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual".split())


def with_itself(graph: Graph, index: int, values: Sequence[Any]) -> np.ndarray | None:
    """The results in which an element meets its own copy, going by an engine's own values.

    A value that occurs twice is left out, since the engine may have told the two apart inside.
    """
    if graph.nodes[index].op_type not in _COMPARISONS or len(values) != 2:
        return None
    first, second = graph.reads[index]
    for source, copy, value in ((first, second, values[0]), (second, first, values[1])):
        if _is_picked_from(graph, copy, source):
            _, which, counts = np.unique(value, return_inverse=True, return_counts=True)
            return np.asarray((values[0] == values[1]) & (counts[which] == 1).reshape(value.shape))
    return None


def _is_picked_from(graph: Graph, copy: str, source: str) -> bool:
    def picking(readers: Sequence[int]) -> list[int]:
        return [reader for reader in readers if graph.nodes[reader].op_type in EXACT_OPS]

    below = spread(picking(graph.consumers[source]), lambda index: picking(graph.readers(index)))
    return graph.producer.get(copy) in below
