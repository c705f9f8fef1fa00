"""What is known of the tensors that one node reads, while rows are followed through a graph."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from bisect_trt.graph.edit import Editor
from bisect_trt.graph.site import NotApplicableError, require
from bisect_trt.graph.types import dimensions

LONGEST_LIST = 64  # A longer vector of integers is data, and holds no sizes or axes.
INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


@dataclass(frozen=True)
class Count:
    """The size of an axis that holds the picked rows, one after another."""

    source: Hashable  # Equal for nodes that pick the same rows.
    each: int | None = 1  # The places that one row takes on the axis.
    most: int | None = None  # More rows than this need not come out right.

    def matches(self, other: Size) -> bool:
        if not isinstance(other, Count) or other.source != self.source:
            return False
        return self.each is None or other.each is None or self.each == other.each


Size = int | Count | None  # None is unknown, but does not follow from the number of rows.
Sizes = tuple[Size, ...]


@dataclass
class Followed:
    """A tensor that is in none of these is the same whichever rows are picked."""

    # The shapes of tensors in which each row follows from its own pick alone. Each has one Count.
    rows: dict[str, Sizes] = field(default_factory=dict)
    # The values of short lists of sizes, which may hold a Count.
    lists: dict[str, np.ndarray] = field(default_factory=dict)
    # For any other tensor behind the picks, the node at which the rows could not be followed.
    lost: dict[str, onnx.NodeProto] = field(default_factory=dict)

    def depends_on_picks(self, name: str) -> bool:
        if name in self.lists:
            return has_count(self.lists[name].flat)
        return name in self.rows or name in self.lost


class Step:
    """One node. Each method raises `NotApplicableError` for what it cannot know."""

    def __init__(
        self,
        node: onnx.NodeProto,
        editor: Editor,
        known: Followed,
        types: Mapping[str, onnx.TypeProto],
    ) -> None:
        self.site = editor.site(node)
        self._editor = editor
        self.known = known
        self.heeded: set[int] = set()  # The inputs that a rule has asked about.
        self._types = types

    def at(self, node: onnx.NodeProto) -> Step:
        return Step(node, self._editor, self.known, self._types)

    def has(self, position: int) -> bool:
        return bool(self.site.optional_input(position))

    def shape(self, position: int) -> Sizes:
        """Of an input that is read as data, which the number of rows must not be."""
        name = self.site.optional_input(position)
        require(name not in self.known.lists or not self.known.depends_on_picks(name))
        self.heeded.add(position)
        return self.shape_of(name)

    def shapes(self) -> list[Sizes]:
        return [self.shape(at) for at in range(len(self.site.inputs)) if self.has(at)]

    def shape_of(self, name: str) -> Sizes:
        if name in self.known.rows:
            return self.known.rows[name]
        if name in self.known.lists:
            return self.known.lists[name].shape
        dims = dimensions(self._types.get(name, onnx.TypeProto()))
        if dims is None:
            dims = self.site.dimensions(name)
        return tuple(size if isinstance(size, int) else None for size in dims)

    def values(self, position: int) -> np.ndarray:
        """Of a short list of integers. Each is a `Size`."""
        name = self.site.optional_input(position)
        self.heeded.add(position)
        if name in self.known.lists:
            return self.known.lists[name]
        require(name not in self.known.rows and self.site.element_type(name) in INDEX_TYPES)
        shape = fixed(self.shape_of(name))
        require(len(shape) <= 1 and math.prod(shape) <= LONGEST_LIST)
        constant = self.site.constant(name)
        return np.full(shape, None) if constant is None else constant.astype(object)

    def sizes(self, position: int) -> Sizes:
        return tuple(self.values(position).flat)

    def setting(self, name: str, position: int) -> list[int]:
        """Integers that are an attribute in some opsets and an input in others."""
        if self.has(position):
            return fixed(self.sizes(position))
        return list(self.site.attribute(name, ()))

    def axis(self, rank: int, default: int) -> int:
        return on_axes([self.site.attribute("axis", default)], rank)[0]


def has_count(sizes: Iterable[Size]) -> bool:
    return any(isinstance(size, Count) for size in sizes)


def row_axis(shape: Sizes) -> tuple[int, Count]:
    found = [(axis, size) for axis, size in enumerate(shape) if isinstance(size, Count)]
    require(len(found) == 1)
    return found[0]


def fixed(sizes: Iterable[Size]) -> list[int]:
    numbers = []
    for size in sizes:
        if not isinstance(size, int):
            raise NotApplicableError
        numbers.append(size)
    return numbers


def on_axes(axes: Iterable[int], rank: int) -> list[int]:
    axes = list(axes)
    require(all(-rank <= axis < rank for axis in axes))
    return [axis % rank for axis in axes]


def product(sizes: Iterable[Size]) -> int | None:
    """None if one is unknown."""
    sizes = list(sizes)
    require(not has_count(sizes))
    return None if None in sizes else math.prod(fixed(sizes))


def merged(sizes: Sizes) -> Size:
    """The size of these axes as one. An axis before that of the rows would interleave them."""
    if not has_count(sizes):
        return product(sizes)
    axis, count = row_axis(sizes)
    require(product(sizes[:axis]) == 1)
    return Count(count.source, product((count.each, *sizes[axis + 1 :])), count.most)
