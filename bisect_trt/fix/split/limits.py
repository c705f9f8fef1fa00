"""Says whether an engine takes the tensors that reach it.

`fits` is copied into the chain's program, so it uses nothing else of ours.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy

from bisect_trt.core.experiment import Profile
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import dimensions, fixed_shape

Sizes = dict[str, list[tuple[int | str, int, int]]]  # Each axis's name, its least and its most.
Limits = tuple[Sizes, dict[str, list[tuple[int, int]]]]  # With the least and most of each value.


def limits(graph: Graph, profiles: Sequence[Profile]) -> list[Limits]:
    """One entry for each profile."""
    found: list[Limits] = []
    fixed = {name: fixed_shape(value.type) for name, value in graph.inputs.items()}
    for profile in profiles or ({},):
        sizes: Sizes = {
            n: [(k, k, k) for k in shape] for n, shape in fixed.items() if shape is not None
        }
        values = {}
        for name, span in profile.items():
            low, _, high = span.shapes
            labels = dimensions(graph.inputs[name].type) or ("?",) * len(low)
            sizes[name] = list(zip(labels, low, high, strict=True))
            if span.values:
                values[name] = list(zip(span.values[0], span.values[2], strict=True))
        found.append((sizes, values))
    return found


def fits(limits: Limits, feeds: Mapping[str, numpy.ndarray]) -> bool:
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
