"""Tells which nodes a draft keeps in FP32, by reason and module."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict

from bisect_trt.conversion.kept import Kept, Reason, in_float32
from bisect_trt.core.findings import Fix, NodeGroup
from bisect_trt.diagnose.explain.conversion import headroom
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.solve import Solver
from bisect_trt.graph.precision import can_widen
from bisect_trt.graph.source import scope_of


def with_kept_nodes(fix: Fix, draft: Draft, solver: Solver) -> Fix:
    graph, kept = draft.problem.graph, _all_kept(draft)
    reasons = kept.reasons
    how = dict.fromkeys(kept.summed, "sums") | dict.fromkeys(kept.scaled, "scaled")
    names = [
        node.name
        for index, node in enumerate(graph.nodes)
        if node.name in reasons and (reasons[node.name] != Reason.REMEDY or can_widen(graph, index))
    ]
    alike: dict[tuple[Reason, str, str], list[str]] = defaultdict(list)
    for name in names:
        module = scope_of(graph.nodes[graph.index[name]])
        alike[reasons[name], how.get(name, "float32"), re.sub(r"\.\d+\b", ".*", module)].append(
            name
        )
    groups = [
        NodeGroup(reason.value, module, tuple(members), treatment)
        for (reason, treatment, module), members in alike.items()
    ]
    return dataclasses.replace(
        fix,
        float32_nodes=tuple(names),
        float32_groups=tuple(groups),
        headroom=headroom(solver.protection.nearest(dataclasses.replace(draft, kept=kept))),
        node_count=len(graph.nodes),
    )


def _all_kept(draft: Draft) -> Kept:
    """With the nodes that a rewrite or a definition has made, and holds in FP32 itself."""
    return draft.kept | in_float32(draft.problem.widened - draft.kept.names, Reason.REMEDY)
