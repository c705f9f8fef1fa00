"""Each slot of a cache takes the update that lands on it, or else keeps what it had."""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import count_to, filled, operand, optional

OP_TYPES = ("TensorScatter",)
TITLE = "as a gather and a Where"


def rewrite(site: Site) -> str:
    cache, update = operand(site, 0), operand(site, 1)
    axis = site.attribute("axis", -2) % cache.rank
    require(axis)
    room = cache.size(axis)
    starts = (optional(site, 2) or filled(room, 0, 1)).on_axis(cache.rank - 1)
    steps = count_to(site, room).on_axis(cache.rank - 1 - axis) - starts
    if site.attribute("mode", "linear") == "circular":
        steps = (steps % room + room) % room
    written = (steps > -1) & (steps < update.size(axis))
    places = steps.where(written, 0).op("Expand", cache.op("Shape", element=room.element))
    return update.op("GatherElements", places, axis=axis).where(written, cache).name
