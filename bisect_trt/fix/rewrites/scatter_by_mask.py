"""Every row looks at every update, and reduces those that are meant for it."""

from __future__ import annotations

from bisect_trt.fix.rewrites import _scatter
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import count_to

OP_TYPES = _scatter.OP_TYPES
TITLE = "as a masked reduction of all updates"
_MOST_PAIRS = 1 << 24  # 64 MiB in FP32. Beyond that, `scatter_in_rounds` is the way.


def rewrite(site: Site) -> str:
    with site.in_float32():
        scatter = _scatter.flattened(site)
        require(0 < int(scatter.rows) * int(scatter.count) * int(scatter.width) <= _MOST_PAIRS)
        meant = scatter.targets.equals(count_to(site, scatter.rows).unsqueeze(1)).unsqueeze(2)
        if scatter.combine == "Add":
            joined = scatter.updates.where(meant, 0).reduce("Sum", 1)
        elif scatter.combine == "Mul":
            joined = scatter.updates.where(meant, 1).reduce("Prod", 1)
        else:
            own = scatter.table.unsqueeze(1)
            joined = scatter.updates.where(meant, own).reduce(scatter.combine, 1)
        table = scatter.table.op(scatter.combine, joined)
    return _scatter.restored(site, table)
