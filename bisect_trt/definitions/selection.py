"""Picks the best scores and suppresses overlapping boxes, with sizes that no value changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.graph.tensor import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    Size,
    Tensor,
    concat,
    constant,
    count_to,
    filled,
)

LARGEST_K = 3840  # TensorRT's limit for one TopK.
OUT = -math.inf  # The score of a box that is no candidate.


@dataclass(frozen=True)
class Boxes:
    """The lower and the upper edge on each of two axes. Each tensor is groups by boxes."""

    low: Sequence[Tensor]
    high: Sequence[Tensor]

    @classmethod
    def between(cls, corners: Tensor) -> Boxes:
        """From two opposite corners, as four values along the third axis."""
        pairs = [(corners.gather(axis, 2), corners.gather(axis + 2, 2)) for axis in range(2)]
        return cls([a.op("Min", b) for a, b in pairs], [a.op("Max", b) for a, b in pairs])

    def at(self, places: Tensor) -> Boxes:
        return Boxes([pick(e, places) for e in self.low], [pick(e, places) for e in self.high])

    def shared_with(self, other: Boxes) -> Boxes:
        """A side is negative where the two do not meet."""
        return Boxes(
            [a.op("Max", b) for a, b in zip(self.low, other.low, strict=True)],
            [a.op("Min", b) for a, b in zip(self.high, other.high, strict=True)],
        )

    @property
    def sides(self) -> list[Tensor]:
        return [high - low for low, high in zip(self.low, self.high, strict=True)]

    def area(self, margin: float = 0.0) -> Tensor:
        height, width = (side.op("Relu") + margin for side in self.sides)
        return height * width


def pick(rows: Tensor, places: Tensor) -> Tensor:
    return rows.op("GatherElements", places, axis=1)


def overlap(one: Boxes, other: Boxes) -> Tensor:
    """Intersection over union, which is zero where two boxes share no area."""
    shared = one.shared_with(other).area()
    return (shared / (one.area() + other.area() - shared)).where(shared > 0, 0)


def corners_of(centred: Tensor) -> Tensor:
    """From a centre and two sides, along the third axis."""
    centre, half = centred.slice(2, 0, 2), centred.slice(2, 2, 4) * 0.5
    return concat([centre - half, centre + half], 2)


def top_k(scores: Tensor, count: int, axis: int) -> tuple[Tensor, Tensor]:
    """The largest FP32 values and their places, in as many rounds as TensorRT needs.

    A value of `OUT` may come with a place that an earlier round took.
    """
    site = scores.site

    def one_round(left: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
        values, places = site.op_with(2, "TopK", left.name, site.integers([wanted]), axis=axis)
        return Tensor(site, FLOAT, values), Tensor(site, INT64, places)

    left, found = scores, []
    for start in range(0, count, LARGEST_K):
        found.append(one_round(left, min(LARGEST_K, count - start)))
        places = found[-1][1]
        taken = left.alike(OUT).op("Expand", places.op("Shape"))
        left = left.op("ScatterElements", places, taken, axis=axis)
    return concat([each[0] for each in found], axis), concat([each[1] for each in found], axis)


def best(scores: Tensor, length: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `top_k` of each row, but rows may be shorter: the rest is then `OUT`, at place 0."""
    if length.value is not None and int(length) >= count:
        return top_k(scores, count, 1)
    padded = concat([scores, filled(scores, OUT, scores.size(0), count)], 1)
    values, places = top_k(padded, count, 1)
    return values, places.where(places < length, 0)


def at_most(count: int, length: Tensor) -> int:
    return count if length.value is None else max(min(count, int(length)), 1)


def suppressed(
    boxes: Boxes,
    scores: Tensor,
    length: Size,
    rounds: int,
    too_close: Callable[[Boxes, Boxes], Tensor],
    labels: Tensor | None = None,
) -> Tensor:
    """The scores of the boxes that stay, and `OUT` for all others.

    Each round keeps the best box that is left in each group, the first of equals, and drops those
    that are too close to it. With `labels`, only boxes of one label drop each other.
    """
    site = scores.site
    places = count_to(site, length).cast(INT32).unsqueeze(0)
    nothing = scores.alike(OUT).op("Expand", scores.op("Shape", element=INT64))

    def one_round(_step: str, going: str, before: str, so_far: str) -> list[tuple[str, int]]:
        left, kept = Tensor(site, FLOAT, before), Tensor(site, FLOAT, so_far)
        is_best = left.equals(left.reduce("Max", 1, keep=True))
        first = places.where(is_best, np.iinfo(np.int32).max).reduce("Min", 1, keep=True)
        is_first, dropped = places.equals(first), too_close(boxes.at(first), boxes)
        if labels is not None:
            dropped = dropped & labels.equals(pick(labels, first))
        results = (
            Tensor(site, BOOL, going).op("Identity"),
            left.alike(OUT).where(is_first | dropped, left),
            kept.op("Max", left.where(is_first, OUT)),
        )
        return [(each.name, each.element) for each in results]

    body = site.body([(INT64, 0), (BOOL, 0), (FLOAT, 2), (FLOAT, 2)], one_round)
    start = (constant(site, rounds), constant(site, 1, BOOL), scores, nothing)
    _, kept = site.op_with(2, "Loop", *(each.name for each in start), body=body)
    return Tensor(site, FLOAT, kept).reshape_like(scores)


def boxes_at(boxes: Tensor, anchors: Tensor, labels: Tensor, per_anchor: Tensor) -> Tensor:
    """From images by boxes by 4, where an anchor has one box or else one for each label."""
    places = anchors * per_anchor + labels * (per_anchor > 1).cast(INT64)
    return rows_at(boxes, places)


def rows_at(boxes: Tensor, places: Tensor) -> Tensor:
    spread = places.unsqueeze(2).op("Expand", [1, 1, 4])
    return boxes.op("GatherElements", spread, axis=1)
