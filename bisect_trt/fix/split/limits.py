"""Says whether an engine takes the tensors that reach it.

`has_ranks` and `fits` are copied into the chain's program, so they use nothing else of ours, and
stay valid on Python 3.8.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy

from bisect_trt.core.experiment import Profile
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import dimensions

# By input: the name, the least and the most of each axis, and the least and the most of each value.
Limits = tuple[dict[str, list[tuple[int | str, int, int]]], dict[str, list[tuple[int, int]]]]


def limits(graph: Graph, profiles: Sequence[Profile]) -> list[Limits]:
    """One entry for each profile."""
    found: list[Limits] = []
    for profile in profiles or ({},):
        sizes, values = {}, {}
        for name, span in profile.items():
            low, _, high = span.shapes
            labels = dimensions(graph.inputs[name].type) or ("?",) * len(low)
            sizes[name] = list(zip(labels, low, high, strict=True))
            if span.values:
                values[name] = list(zip(span.values[0], span.values[2], strict=True))
        found.append((sizes, values))
    return found


def ranks(graph: Graph) -> dict[str, int]:
    stated = {name: dimensions(value.type) for name, value in graph.inputs.items()}
    return {name: len(dims) for name, dims in stated.items() if dims is not None}


def has_ranks(ranks: dict[str, int], feeds: Any) -> bool:
    return all(numpy.ndim(feeds[name]) == rank for name, rank in ranks.items())


def fits(limits: Limits, feeds: Any) -> bool:
    """Whether each axis and value is within its range, and axes of one name are equally long."""
    sizes, values = limits
    named: dict[int | str, int] = {}
    for name, axes in sizes.items():
        shape = numpy.shape(feeds[name])
        if len(shape) != len(axes):
            return False
        for axis, (label, least, most) in enumerate(axes):
            if not least <= shape[axis] <= most:
                return False
            if label != "?" and named.setdefault(label, shape[axis]) != shape[axis]:
                return False
    return all(
        least <= numpy.ravel(feeds[name])[position] <= most
        for name, bounds in values.items()
        for position, (least, most) in enumerate(bounds)
    )
