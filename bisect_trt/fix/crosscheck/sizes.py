"""Other shapes for a model's inputs, within its profiles or else wherever its axes are free.

Nothing here knows which sizes must move together. The model fails on shapes that break such a tie,
and those are passed over.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bisect_trt.core.experiment import Profile, Shape
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import dimensions
from bisect_trt.numerics.evaluation import Tensors

_TOO_SMALL_TO_HALVE = 4  # Half of less is 1, which broadcasts.


@dataclass(frozen=True)
class _Size:
    """Free axes that have one name, by input and position."""

    axes: tuple[tuple[str, int], ...]
    given: int
    low: int
    high: int

    @property
    def is_batch(self) -> bool:
        return self.axes[0][1] == 0

    @property
    def other(self) -> int:
        """Halving keeps a size divisible, as a network with strides needs."""
        if self.given >= _TOO_SMALL_TO_HALVE and self.low < self.given:
            return self.given // 2
        return self.given + 2 if self.high > self.given else self.given - 1


def other_shapes(
    graph: Graph, sample: Tensors, profiles: Sequence[Profile], inputs: Collection[str]
) -> list[dict[str, Shape]]:
    """Other shapes to try for these inputs, with the most telling first."""
    sizes = _free_sizes(graph, sample, profiles, inputs)
    if not sizes:
        return []
    found: list[dict[str, Shape]] = []
    for wanted in _choices(sizes):
        shapes = {name: list(sample[name].shape) for size in sizes for name, _ in size.axes}
        for size in sizes:
            for name, axis in size.axes:
                shapes[name][axis] = min(max(wanted.get(size, size.given), size.low), size.high)
        fitted = {name: tuple(shape) for name, shape in shapes.items()}
        if fitted not in found and any(fitted[name] != sample[name].shape for name in fitted):
            found.append(fitted)
    return found


def show_shapes(shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def _choices(sizes: Sequence[_Size]) -> Iterator[dict[_Size, int]]:
    """A size that is left out stays as in the sample."""
    yield {size: size.other for size in sizes}
    yield dict.fromkeys(sizes, 1)
    for size in sorted(sizes, key=lambda size: size.is_batch):
        yield {size: 1}
        yield {size: size.other}
    if sides := [size for size in sizes if not size.is_batch]:
        yield dict.fromkeys(sides, max(min(size.given for size in sides), 2))
    # Where one size is the sum of two, one term can only move along with the sum.
    for still in sizes:
        yield {size: size.given + 1 for size in sizes if size is not still}


def _free_sizes(
    graph: Graph, sample: Tensors, profiles: Sequence[Profile], inputs: Collection[str]
) -> list[_Size]:
    groups: dict[Hashable, list[tuple[str, int]]] = defaultdict(list)
    for name in (name for name in graph.inputs if name in inputs):
        dims = dimensions(graph.inputs[name].type) or ("?",) * sample[name].ndim
        for axis, dim in enumerate(dims):
            if isinstance(dim, str):
                groups[(name, axis) if dim == "?" else dim].append((name, axis))
    sizes = []
    for axes in groups.values():
        name, axis = axes[0]
        given = sample[name].shape[axis]
        spans = [profile[name].shapes for profile in profiles if name in profile]
        low = min((span[0][axis] for span in spans), default=min(given, 1))
        high = max((span[2][axis] for span in spans), default=sys.maxsize)
        if low < high:
            sizes.append(_Size(tuple(axes), given, low, high))
    return sizes
