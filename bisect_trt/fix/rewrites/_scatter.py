"""ScatterND and ScatterElements in one form: rows of updates, each for one row of a table."""

from __future__ import annotations

from dataclasses import dataclass

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import BYTES, INT32, INT64, Tensor, count_to, operand, product

OP_TYPES = ("ScatterElements", "ScatterND")
_COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


@dataclass(frozen=True)
class Scatter:
    combine: str  # The operator that joins two values.
    table: Tensor  # [rows, width]
    targets: Tensor  # [count], none negative.
    updates: Tensor  # [count, width]
    rows: Tensor
    count: Tensor
    width: Tensor


def flattened(site: Site) -> Scatter:
    require(site.attribute("reduction") in _COMBINE)
    data, indices, updates = (operand(site, position) for position in range(3))
    sizes, places = data.sizes, indices.cast(INT64)

    def wrapped(place: Tensor, axis: int) -> Tensor:
        return (place + sizes[axis]).where(place < 0, place)

    if site.node.op_type == "ScatterND":
        coordinates = [wrapped(places.gather(i, -1), i) for i in range(int(indices.size(-1)))]
        count = product(site, indices.sizes[:-1])
    else:
        require(data.rank == indices.rank > 0)
        axis = site.attribute("axis", 0) % data.rank
        coordinates = [
            wrapped(places, i) if i == axis else count_to(site, size).on_axis(data.rank - 1 - i)
            for i, size in enumerate(indices.sizes)
        ]
        count = product(site, indices.sizes)
    depth = len(coordinates)
    require(depth)
    targets = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=False):
        targets = targets * size + coordinate

    rows, width = product(site, sizes[:depth]), product(site, sizes[depth:])
    if data.element not in (INT32, INT64):
        require(data.element not in BYTES)  # Their sums wrap around.
        data, updates = data.widened(), updates.widened()
    table, updates = data.reshape(-1, width), updates.reshape(-1, width)
    combine = _COMBINE[site.attribute("reduction")]
    return Scatter(combine, table, targets.reshape(-1), updates, rows, count, width)


def restored(site: Site, table: Tensor) -> str:
    data = operand(site, 0)
    return table.reshape_like(data).cast(data.element).name
