"""Tells which nodes a draft keeps in FP32, by reason and module."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict

from bisect_trt.conversion.kept import Reason
from bisect_trt.core.findings import Fix, NodeGroup
from bisect_trt.diagnose.explain.conversion import headroom
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.solve import Solver
from bisect_trt.graph.source import scope_of


def with_kept_nodes(fix: Fix, draft: Draft, solver: Solver) -> Fix:
    graph, kept = draft.problem.graph, draft.kept
    reasons = kept.reasons
    how = dict.fromkeys(kept.summed, "sums") | dict.fromkeys(kept.scaled, "scaled")
    names = [node.name for node in graph.nodes if node.name in reasons]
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
        headroom=headroom(solver.protection.nearest(draft)),
    )
