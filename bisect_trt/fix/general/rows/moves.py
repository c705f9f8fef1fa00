"""The shapes that operators which only move elements give, where they keep the rows apart."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from bisect_trt.fix.general.rows.step import (
    Count,
    Size,
    Sizes,
    Step,
    has_count,
    merged,
    on_axes,
    product,
    row_axis,
)
from bisect_trt.graph.site import require

_TO_THE_END = 2**31 - 1  # Exporters end an open slice with the largest INT32 or INT64.


def broadcast(shapes: Sequence[Sizes]) -> Sizes:
    rank = max(map(len, shapes))
    aligned = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return tuple(
        _common([size for size in sizes if size != 1] or [1])
        for sizes in zip(*aligned, strict=True)
    )


def _common(sizes: Sequence[Size]) -> Size:
    """Rows meet only their own kind, since anything else would be matched by its position."""
    for size in sizes:
        if isinstance(size, Count):
            require(all(map(size.matches, sizes)))
            return size
    return next((size for size in sizes if size is not None), None)


def resized(shape: Sizes, axes: Collection[int], size: Size = None) -> Sizes:
    require(not has_count(shape[axis] for axis in axes))
    return tuple(size if axis in axes else old for axis, old in enumerate(shape))


def without(shape: Sizes, axes: Collection[int]) -> Sizes:
    require(not has_count(shape[axis] for axis in axes))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def transpose(step: Step) -> Sizes:
    shape = step.shape(0)
    order = step.site.attribute("perm", range(len(shape))[::-1])
    return tuple(shape[axis] for axis in on_axes(order, len(shape)))


def squeeze(step: Step) -> Sizes:
    shape = step.shape(0)
    if axes := step.setting("axes", 1):
        return without(shape, on_axes(axes, len(shape)))
    require(None not in shape)
    return tuple(size for size in shape if size != 1)


def unsqueeze(step: Step) -> Sizes:
    shape, axes = list(step.shape(0)), step.setting("axes", 1)
    for axis in sorted(on_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return tuple(shape)


def flatten(step: Step) -> Sizes:
    shape, axis = step.shape(0), step.site.attribute("axis", 1)
    return merged(shape[:axis]), merged(shape[axis:])


def reshape(step: Step) -> Sizes:
    """A row stays whole if as many elements come before the axis of the rows as did."""
    shape, target = step.shape(0), list(step.sizes(1))
    axis, count = row_axis(shape)
    if not step.site.attribute("allowzero", 0):
        require(0 not in target[len(shape) :])
        target = [shape[at] if size == 0 else size for at, size in enumerate(target)]
    if not has_count(target):
        require(-1 in target)
        at = target.index(-1)
        width, rest = product((count.each, *shape[axis + 1 :])), product(target[at + 1 :])
        require(width is None or (rest and width % rest == 0))
        target[at] = Count(count.source, width // rest if width and rest else None, count.most)
    result = tuple(None if size == -1 else size for size in target)
    at, new = row_axis(result)
    before = product(shape[:axis])
    require(new.source == count.source)
    require(result[:at] == shape[:axis] or (before and before == product(result[:at])))
    return result


def concat(step: Step) -> Sizes:
    shapes = step.shapes()
    require(len(set(map(len, shapes))) == 1)
    axis = step.axis(len(shapes[0]), 0)
    others = [_common(sizes) for sizes in zip(*(without(s, [axis]) for s in shapes), strict=True)]
    lengths = [size for shape in shapes if isinstance(size := shape[axis], int)]
    others.insert(axis, sum(lengths) if len(lengths) == len(shapes) else None)
    return tuple(others)


def split(step: Step) -> Sizes:
    shape = step.shape(0)
    return resized(shape, [step.axis(len(shape), 0)])


def slice_(step: Step) -> Sizes:
    shape = list(step.shape(0))
    starts = step.sizes(1) if step.has(1) else step.setting("starts", 1)
    ends = step.sizes(2) if step.has(2) else step.setting("ends", 2)
    axes = on_axes(step.setting("axes", 3) or range(len(starts)), len(shape))
    strides = step.setting("steps", 4) or [1] * len(axes)
    require(len(starts) == len(ends) == len(axes) == len(strides))
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        size = shape[axis]
        if isinstance(size, Count):
            require(start == 0 and stride == 1 and _keeps_all(size, end))
        elif isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
            shape[axis] = len(range(size)[start:end:stride]) if stride > 0 else None
        else:
            require(not has_count((start, end)))
            shape[axis] = None
    return tuple(shape)


def _keeps_all(count: Count, end: Size) -> bool:
    if isinstance(end, int):
        return end >= (product((count.most, count.each)) or _TO_THE_END)
    return count.matches(end)


def pad(step: Step) -> Sizes:
    shape, pads = step.shape(0), step.setting("pads", 1)
    axes = on_axes(step.setting("axes", 3) or range(len(shape)), len(shape))
    return resized(shape, [axis for at, axis in enumerate(axes) if any(pads[at :: len(axes)])])


def tile(step: Step) -> Sizes:
    shape, repeats = step.shape(0), step.sizes(1)
    require(len(shape) == len(repeats))
    # Copies of one element, one for each row, are rows too. Copies of the rows are not.
    require(all(1 in pair for pair in zip(shape, repeats, strict=True) if has_count(pair)))
    return tuple(map(merged, zip(shape, repeats, strict=True)))


def gather(step: Step) -> Sizes:
    table, places = step.shapes()
    axis = step.axis(len(table), 0)
    others = without(table, [axis])
    return (*others[:axis], *places, *others[axis:])


def gather_elements(step: Step) -> Sizes:
    table, places = step.shapes()
    require(len(table) == len(places))
    axis = step.axis(len(table), 0)
    for pair in zip(without(table, [axis]), places[:axis] + places[axis + 1 :], strict=True):
        _common(pair)
    return places


def gather_nd(step: Step) -> Sizes:
    table, places = step.shapes()
    require(places and not has_count(table) and not step.site.attribute("batch_dims", 0))
    depth = places[-1]
    require(isinstance(depth, int))
    return (*places[:-1], *table[product([depth]) :])
