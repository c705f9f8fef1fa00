"""A Loop in which each row takes one of its waiting updates, until none is left.

A plain scatter of the updates' numbers picks them: where several name one row, any may win. So
there are as many rounds as the busiest row has updates, and memory grows only with the tensors.
"""

from __future__ import annotations

from bisect_trt.fix.rewrites import _scatter
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import BOOL, INT32, INT64, Tensor, constant, count_to, filled

OP_TYPES = _scatter.OP_TYPES
TITLE = "as a Loop of plain scatters"


def rewrite(site: Site) -> str:
    with site.in_float32():
        scatter = _scatter.flattened(site)
        # TensorRT-RTX 1.6 gets this Loop wrong, or cannot run it, if any size is dynamic.
        require(int(scatter.rows) * int(scatter.width) and int(scatter.count) >= 0)
        element = scatter.table.element
        numbers = count_to(site, scatter.count).cast(INT32)
        nobody = filled(numbers, -1, scatter.rows + 1)
        finished = scatter.rows.cast(INT32)  # An update that is done aims at one spare row.

        def one_round(_step: str, _going: str, before: str, aims: str) -> list[tuple[str, int]]:
            table, targets = Tensor(site, element, before), Tensor(site, INT32, aims)
            winners = nobody.op("ScatterElements", targets, numbers)
            chosen = winners.slice(0, 0, -1)
            joined = table.op(scatter.combine, scatter.updates.gather(chosen.at_least(0)))
            table = joined.where((chosen > -1).unsqueeze(1), table)
            targets = targets.where(~winners.gather(targets).equals(numbers), finished)
            going = targets.reduce("Min", 0) < finished
            return [(each.name, each.element) for each in (going, table, targets)]

        body = site.body([(INT64, 0), (BOOL, 0), (element, 2), (INT32, 1)], one_round)
        start = (
            scatter.count,
            constant(site, value=True, element=BOOL),
            scatter.table,
            scatter.targets.cast(INT32),
        )
        table, _ = site.op_with(2, "Loop", *(each.name for each in start), body=body)
    return _scatter.restored(site, Tensor(site, element, table))
