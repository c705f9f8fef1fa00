"""Words for one refusal that lies in the bodies of several nodes."""

from __future__ import annotations

from dataclasses import replace

from bisect_trt.core.findings import Finding
from bisect_trt.diagnose.classify.unsupported import Unsupported
from bisect_trt.diagnose.explain.describe import listing, node_infos
from bisect_trt.report.text import counted


def in_several_bodies(fault: Unsupported, finding: Finding) -> tuple[Finding, str]:
    """Extends `finding` from its first place to all of them. Also gives a phrase for those."""
    places = [finding.nodes]
    for index, inner in fault.inner_elsewhere.items():
        inside = (fault.trial.graph.nodes[index].name,)
        places.append(
            tuple(replace(n, inside=inside) for n in node_infos(inner.trial, inner.nodes))
        )
    nodes = tuple(node for place in places for node in place)
    names = tuple(tuple(node.name for node in place) for place in places)
    operators = " + ".join(node.op_type for node in finding.nodes if not node.supporting)
    where = f"{counted(len(places), 'place')}, inside {listing(fault.trial.names(fault.nodes))}"
    return replace(finding, nodes=nodes, places=names), f"{operators} in {where}"
