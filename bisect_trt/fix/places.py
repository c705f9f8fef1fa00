"""Where in a model a remedy goes: at a finding's own tensors, and at those that resemble them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from bisect_trt.core.findings import Finding, NodeInfo
from bisect_trt.diagnose.reduce.alike import like_nodes, like_tensors, wiring
from bisect_trt.fix.remedy import Remedy
from bisect_trt.graph.index import Graph, all_nodes, clusters
from bisect_trt.numerics.noise import PRODUCTS

_MOST_TENSORS_A_PLACE = 4
_RINGS = (3, 2, 1)  # Of a tensor's wiring. The fewer that must agree, the more tensors are alike.
# What a race needs is two branches that meet. What lies further up each branch does not matter.
_RINGS_OF_A_RACE = 2


def nodes_in(graph: Graph, finding: Finding) -> set[int]:
    return {graph.index[node.name] for node in finding.nodes if node.name in graph.index}


def with_like_places(graph: Graph, finding: Finding) -> Finding:
    """A like place that is right on the samples may be behind a gate, or need other values."""
    places = list(finding.places) or [tuple(node.name for node in finding.nodes)]
    if not places[0] or not graph.index.keys() >= set(places[0]):
        return finding
    first = sorted(graph.index[name] for name in places[0])
    others = set(range(len(graph.nodes))) - nodes_in(graph, finding)
    between = graph.descendants(first) & graph.ancestors(graph.written_by(first))
    nodes = list(finding.nodes)
    for like in like_nodes(graph, first, others, between & graph.quantizers):
        found = [graph.nodes[index] for index in like]
        # One operator alone says little, so its attributes must agree too.
        if len(found) > 1 or found[0].attribute == graph.nodes[first[0]].attribute:
            places.append(tuple(node.name for node in found))
            nodes += [NodeInfo(node.name, node.op_type) for node in found]
    return dataclasses.replace(finding, nodes=tuple(nodes), places=tuple(places))


def in_each_place(graph: Graph, finding: Finding, tensors: Sequence[str]) -> list[str]:
    """These tensors of the finding's first place, and their counterparts in the others."""
    others = {graph.index[n] for place in finding.places[1:] for n in place if n in graph.index}
    return like_tensors(graph, tensors, 2, others)


def inner_tensors(graph: Graph, finding: Finding) -> list[str]:
    """The tensors between a finding's nodes, or on both sides of a single one, and triggers."""
    tensors = []
    for nodes in clusters(nodes_in(graph, finding), graph.neighbours):
        made, read = graph.written_by(nodes), graph.read_by(nodes)
        inner = [name for name in made if name in read] or [*read, *made]
        usable = [name for name in inner if name in graph.producer and graph.can_mark(name)]
        tensors += usable[-_MOST_TENSORS_A_PLACE:]
    return list(dict.fromkeys([*tensors, *finding.triggered_by]))


def later_siblings(graph: Graph, finding: Finding) -> list[str]:
    """Nodes that read the same first input as an earlier one, as attention's projections do."""
    read, later = set(), []
    for index in sorted(nodes_in(graph, finding) - graph.derived):
        first = graph.reads[index][0]
        if first in read and not graph.is_derived(first):
            later.append(graph.nodes[index].name)
        read.add(first)
    return later


def ends_of_branches(graph: Graph, finding: Finding, *, likeliest: bool = False) -> list[str]:
    """The tensors by which two branches meet among the finding's nodes."""
    ends = []
    for index in sorted(nodes_in(graph, finding)):
        data = [n for n in graph.reads[index] if n in graph.producer and graph.can_mark(n)]
        if len(data) > 1 and (not likeliest or _is_likely_to_race(graph, index, data)):
            ends += data
    return list(dict.fromkeys(ends))


def _is_likely_to_race(graph: Graph, meeting: int, ends: Sequence[str]) -> bool:
    """Whether an engine may fold it into one branch's kernel, just after the other's has run.

    A product is a kernel of its own. An end that others read too, as a plain shortcut is, was
    finished long before.
    """
    if graph.nodes[meeting].op_type in PRODUCTS:
        return False
    return all(graph.value_readers(name) == [meeting] for name in ends)


def wherever_it_could_race(graph: Graph, tensors: Sequence[str]) -> list[str]:
    """A like place that was steady for some seconds may still race under another load."""
    return like_tensors(graph, tensors, _RINGS_OF_A_RACE, range(len(graph.nodes)))


def widened(graph: Graph, remedy: Remedy) -> Remedy | None:
    """The same remedy in the next larger set of like places, if there is one."""
    if remedy.kind in ("barrier", "output"):
        everywhere = range(len(graph.nodes))
        sets = [like_tensors(graph, remedy.names, rings, everywhere) for rings in _RINGS]
    elif remedy.kind in ("rewrite", "general"):
        nodes = list(all_nodes(graph.nodes))
        operators = {node.op_type for node in nodes if node.name in remedy.names}
        sets = [[node.name for node in nodes if node.op_type in operators]]
    else:
        return None
    for names in sets:
        if len(names) > len(remedy.names):
            return dataclasses.replace(remedy, names=tuple(names))
    return None


def like_groups(graph: Graph, tensors: Sequence[str]) -> list[list[str]]:
    """The tensors of a race's remedy by where they meet. The smallest group is first.

    Both ends of a meeting are in one group, since a barrier on one only makes a race rarer.
    """
    groups: dict[object, list[str]] = {}
    for name in sorted(tensors, key=lambda name: graph.producer.get(name, -1)):
        meeting = None
        if readers := graph.value_readers(name):
            last = max(readers)
            meeting = graph.nodes[last].op_type, wiring(graph, graph.writes[last][0])[2]
        groups.setdefault(meeting, []).append(name)
    return sorted(groups.values(), key=len)
