"""The other places where a model has the operators of a fault, linked in the same way."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from bisect_trt.diagnose.reduce.shrink import Selection
from bisect_trt.graph.index import Graph, bodies, spread
from bisect_trt.trial import Trial

_SURROUNDINGS = 3  # Far enough to reach the node beyond a quantise pair.


@dataclass(frozen=True, eq=False)
class Place:
    """One of the places that have a pattern. Nodes at the same position in `order` correspond."""

    order: tuple[int, ...]
    part: Selection
    cut: Trial | None

    @classmethod
    def of(cls, part: Selection, cut: Trial | None) -> Place:
        return cls(tuple(sorted(part.nodes)), part, cut)


def nodes_of(places: Iterable[Place]) -> frozenset[int]:
    return frozenset(index for place in places for index in place.order)


def support_of(places: Iterable[Place]) -> set[int]:
    return {index for place in places if place.cut for index in place.cut.nodes}


def has_body(graph: Graph, nodes: Iterable[int]) -> bool:
    """Two Ifs or Loops are not alike for being that."""
    return any(body for index in nodes for body in bodies(graph.nodes[index]))


def lookalikes(trial: Trial, first: Place, taken: Collection[int] = ()) -> list[Place]:
    """The places like `first`, in running order. No two share a node, and none is `taken`."""
    graph, core = trial.graph, first.part.nodes
    between = graph.descendants(core) & graph.ancestors(graph.written_by(core), trial.given)
    links = between & support_of([first])
    places = []
    for order in like_nodes(graph, core, trial.nodes.difference(taken), links):
        keep = tuple(_counterparts(graph, first.part.keep, first.order, order))
        part = Selection(frozenset(order), keep, first.part.untied)
        places.append(Place(order, part, trial.cut(part.nodes, keep, untied=part.untied)))
    return places


def like_nodes(
    graph: Graph, core: Collection[int], among: Iterable[int], links: Collection[int] = ()
) -> Iterator[tuple[int, ...]]:
    """The counterparts of these nodes in each other place. `links` may lie between them."""
    pattern = [] if has_body(graph, core) else _linked_order(graph, {*core, *links})
    if not pattern:
        return
    free = set(among).difference(core)
    for start in sorted(free):
        if match := next(_matches(graph, pattern, {}, [start], free), None):
            order = tuple(match[index] for index in sorted(core))
            free.difference_update(order)
            yield order


def in_every_place(
    graph: Graph, tensors: Collection[str], first: Place, places: Iterable[Place]
) -> list[str]:
    """What each place makes where `first` makes these tensors."""
    return [n for place in places for n in _counterparts(graph, tensors, first.order, place.order)]


def among_neighbours(trial: Trial, nodes: Collection[int], others: Collection[int]) -> Trial | None:
    """A cut makes outputs of its ends, which can be the very fault. Here these nodes keep their
    readers, short of `others`."""
    graph = trial.graph
    usable = (trial.nodes - graph.derived).difference(others)
    near = spread(nodes, lambda index: usable.intersection(graph.neighbours(index)), _SURROUNDINGS)
    return trial.cut(near, trial.outputs, untied=True)


def wiring(graph: Graph, tensor: str) -> tuple[object, object, object]:
    """The operators around a tensor, in three rings. Like tensors agree in the inner ones.

    First come its producer and readers. Then comes what else those readers read, in running order.
    Last comes what the producer reads.
    """

    def producers(index: int) -> list[int]:
        data = (name for name in graph.reads[index] if not graph.is_derived(name))
        return sorted(graph.producer[name] for name in data if name in graph.producer)

    def operators(nodes: Iterable[int]) -> tuple[str, ...]:
        return tuple(graph.nodes[index].op_type for index in nodes)

    own = graph.producer[tensor]
    readers = graph.value_readers(tensor)
    joined = [(operators(producers(r)), sum(i < own for i in producers(r))) for r in readers]
    nearest = operators([own]), tuple(sorted(operators(readers)))
    return nearest, tuple(sorted(joined)), operators(producers(own))


def like_tensors(
    graph: Graph, tensors: Collection[str], rings: int, among: Iterable[int]
) -> list[str]:
    """These, and what the nodes in `among` make that has their wiring in so many rings."""
    wanted = {wiring(graph, name)[:rings] for name in tensors if name in graph.producer}
    made = (name for name in graph.written_by(among) if not graph.is_derived(name))
    like = (name for name in made if graph.can_cut(name) and wiring(graph, name)[:rings] in wanted)
    return list(dict.fromkeys([*tensors, *like]))


def _counterparts(
    graph: Graph, tensors: Collection[str], ours: Iterable[int], theirs: Iterable[int]
) -> Iterator[str]:
    for one, other in zip(ours, theirs, strict=True):
        pairs = zip(graph.writes[one], graph.writes[other], strict=False)
        yield from (counterpart for name, counterpart in pairs if name in tensors)


def _linked(graph: Graph, index: int) -> set[int]:
    """Neighbours, and the other readers of its data, which an engine may fuse side by side."""
    data = (name for name in graph.reads[index] if not graph.is_derived(name))
    return {*graph.neighbours(index), *(r for name in data for r in graph.consumers[name])}


def _linked_order(graph: Graph, nodes: Collection[int]) -> list[int]:
    """Each node is linked to an earlier one. Empty if the nodes are not one piece."""
    order = [min(nodes)]
    for index in order:
        order += sorted(_linked(graph, index).intersection(nodes).difference(order))
    return order if len(order) == len(nodes) else []


def _matches(
    graph: Graph, pattern: list[int], match: dict[int, int], near: Iterable[int], free: set[int]
) -> Iterator[dict[int, int]]:
    """Every way to complete `match`, with the pattern's next node taken from `near`."""
    if len(match) == len(pattern):
        yield match
        return
    wanted = pattern[len(match)]
    for index in near:
        if (
            index in free
            and index not in match.values()
            and graph.nodes[index].op_type == graph.nodes[wanted].op_type
            and all(_link(graph, a, wanted) <= _link(graph, b, index) for a, b in match.items())
        ):
            longer = {**match, wanted: index}
            around = itertools.chain.from_iterable(_linked(graph, i) for i in longer.values())
            yield from _matches(graph, pattern, longer, sorted(set(around)), free)


def _link(graph: Graph, one: int, other: int) -> set[str]:
    links = {
        "feeds": other in graph.readers(one),
        "reads": one in graph.readers(other),
        "linked": other in _linked(graph, one),
    }
    return {name for name, holds in links.items() if holds}
