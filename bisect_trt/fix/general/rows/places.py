"""Tells whether a scatter's places differ for all the elements of a mask, picked or not."""

from __future__ import annotations

from bisect_trt.fix.general.rows import RowFollower
from bisect_trt.fix.general.rows.step import INDEX_TYPES, Sizes, Step, fixed, on_axes, row_axis
from bisect_trt.graph.site import require

_SAME_ORDER = ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def coordinates(follower: RowFollower, name: str) -> list[int | None]:
    """For each element of a row, the axis of the mask whose index it is, or None."""
    graph, rows = follower.graph, follower.known.rows
    node, width = graph.nodes[graph.producer[name]], _width(rows[name])
    step = follower.step(node)
    if node.op_type == "NonZero":
        return list(range(width))
    found: list[int | None] = []
    if node.op_type == "Concat":
        found = [each for part in node.input for each in coordinates(follower, part)]
    elif node.input[0] in rows and (taken := _taken(step, name)) is not None:
        before = coordinates(follower, node.input[0])
        found = [before[position] for position in taken]
    return found if len(found) == width else [None] * width


def _width(shape: Sizes) -> int:
    """Of a row that has one axis at most, so that moving it keeps its order."""
    axis, _ = row_axis(shape)
    sizes = [size for size in fixed(shape[:axis] + shape[axis + 1 :]) if size != 1]
    require(len(sizes) <= 1)
    return sizes[0] if sizes else 1


def _taken(step: Step, name: str) -> list[int] | None:
    """The elements of its first input's row that a node hands on unchanged."""
    node, rows = step.site.node, step.known.rows
    everything = list(range(_width(rows[node.input[0]])))
    if node.op_type in _SAME_ORDER or step.site.attribute("to") in INDEX_TYPES:
        return everything
    if node.op_type == "Gather":
        return on_axes(step.setting("indices", 1), len(everything))
    if node.op_type == "Split":
        earlier = node.output[: list(node.output).index(name)]
        return everything[sum(_width(rows[each]) for each in earlier) :][: _width(rows[name])]
    if node.op_type == "Slice":
        starts = [start for start in step.setting("starts", 1) if start] or [0]
        require(len(starts) == 1 and set(step.setting("steps", 4)) <= {1})
        return everything[starts[0] :][: _width(rows[name])]
    return None
