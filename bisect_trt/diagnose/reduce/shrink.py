"""Shrinks a failing set of nodes until none can be removed.

Invariant: the part in hand has been seen to fail. Passes only propose smaller parts, and one gate
accepts them, so a failure that is not monotone can cost minimality but never truth.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from bisect_trt.graph.index import Graph

_ONE_BY_ONE = 8
_LIKELY_SIZES = (2, 3, 4, 8)  # Most faults need few nodes, so these come before halving.


@dataclass(frozen=True)
class Selection:
    """The nodes of a cut, before it is made."""

    nodes: frozenset[int]
    keep: tuple[str, ...] = ()  # Stay outputs even where a node of the part reads them.
    untied: bool = False  # It may end at a quantise pair.


# The part's outputs that are wrong, which may be none if it fails outright. None if it passes.
Fails = Callable[[Selection], Collection[str] | None]
Prefetch = Callable[[Iterable[Selection]], None]  # Hears of the parts that may be tried next.


def shrink(
    graph: Graph,
    part: Selection,
    fails: Fails,
    wrong: Collection[str] = (),
    prefetch: Prefetch = lambda parts: None,
) -> Selection:
    return _Shrinker(graph, part, fails, wrong, prefetch).run()


def without_readers(
    graph: Graph, part: Selection, fails: Fails, built: Callable[[Selection], Collection[int]]
) -> Selection:
    """A cut keeps a quantise pair only for a reader. If it fails without, that is a bystander.

    `built` gives the nodes of a failing part's cut.
    """
    nodes = part.nodes | graph.quantizers.intersection(built(part))
    readers = {r for index in nodes & graph.dequantizers for r in graph.readers(index)}
    ends = [i for i in sorted(readers & nodes) if nodes.isdisjoint(graph.readers(i))]
    parts = [nodes - {index} for index in ends]
    if not part.untied and graph.ends_in_pair(nodes):  # At an output of the model.
        parts.append(nodes)
    for rest in parts:
        keep = tuple(name for name in part.keep if graph.producer.get(name) in rest)
        smaller = Selection(rest, keep, untied=True)
        if (wrong := fails(smaller)) is not None:
            return without_readers(graph, shrink(graph, smaller, fails, wrong), fails, built)
    return replace(part, nodes=graph.whole_pairs(part.nodes)) if part.untied else part


class _Shrinker:
    def __init__(
        self,
        graph: Graph,
        part: Selection,
        fails: Fails,
        wrong: Collection[str],
        prefetch: Prefetch,
    ) -> None:
        self._prefetch = prefetch
        self.graph = graph
        self.part = part
        self.wrong = wrong
        self._fails = fails
        self._passed: set[Selection] = set()

    def run(self) -> Selection:
        self._keep_what_feeds_the_error()
        self._trim(self._order()[::-1])
        self._trim(self._farthest_first(), _LIKELY_SIZES)
        chunk = len(self.part.nodes) // 2
        while len(self.part.nodes) > _ONE_BY_ONE and chunk > 1:
            order = self._order()
            for start in range(0, len(order), chunk):
                self._accept(self.part.nodes.difference(order[start : start + chunk]))
            chunk = min(chunk, len(self.part.nodes)) // 2
        while self._drop_singly():
            pass
        return self.part

    def _smaller(
        self, nodes: Iterable[int], keep: tuple[str, ...] | None = None
    ) -> Selection | None:
        """None if there is nothing new to try."""
        chosen = frozenset(nodes)
        kept = self.part.keep if keep is None else keep
        read = set(self.graph.read_by(chosen))
        kept = tuple(n for n in kept if n in read and self.graph.producer.get(n) in chosen)
        smaller = Selection(chosen, kept, self.part.untied)
        return None if not chosen or smaller == self.part or smaller in self._passed else smaller

    def _expect(self, sets: Iterable[Iterable[int]]) -> None:
        self._prefetch(filter(None, map(self._smaller, sets)))

    def _accept(self, nodes: Iterable[int], keep: tuple[str, ...] | None = None) -> bool:
        if (smaller := self._smaller(nodes, keep)) is None:
            return False
        wrong = self._fails(smaller)
        if wrong is None:
            self._passed.add(smaller)
            return False
        self.part, self.wrong = smaller, wrong
        return True

    def _order(self) -> list[int]:
        """Depth first, so that a run of neighbours in the list is a piece of one branch."""
        graph, nodes = self.graph, self.part.nodes
        ends = [i for i in nodes if not any(reader in nodes for reader in graph.readers(i))]
        outside = {name for name in graph.read_by(nodes) if graph.producer.get(name) not in nodes}
        return graph.post_order(graph.written_by(ends), stop=outside)

    def _keep_what_feeds_the_error(self) -> None:
        graph, nodes = self.graph, self.part.nodes
        outside = {name for name in graph.read_by(nodes) if graph.producer.get(name) not in nodes}
        feeding = [graph.ancestors([name], stop=outside) for name in self.wrong]
        if feeding:
            feeding.sort(key=len)
            self._accept(feeding[0])

    def _farthest_first(self) -> list[int]:
        """By distance from the last node, which trimming has shown to be needed."""
        order = self._order()
        near = dict.fromkeys(order[-1:])
        edge = list(near)
        while edge:
            around = {other for index in edge for other in self.graph.neighbours(index)}
            edge = sorted((around & self.part.nodes) - near.keys(), reverse=True)
            near.update(dict.fromkeys(edge))
        return [index for index in order if index not in near] + list(near)[::-1]

    def _trim(self, order: list[int], first_sizes: Sequence[int] = ()) -> None:
        """Binary search for the most nodes that can go from the front of `order`."""
        can, cannot = 0, len(order)
        self._expect(order[-size:] for size in first_sizes[1:])
        for size in first_sizes:
            if size < len(order) and not can:
                if self._accept(order[-size:]):
                    can = len(order) - size
                else:
                    cannot = len(order) - size
        while cannot - can > 1:
            middle = (can + cannot) // 2
            next_ones = {(can + middle) // 2, (middle + cannot) // 2} - {can, middle}
            self._expect(order[start:] for start in next_ones)
            if self._accept(order[middle:]):
                can = middle
            else:
                cannot = middle

    def _drop_singly(self) -> bool:
        """Tries each node, and then each inner output. True if any could go."""
        before = self.part
        order = sorted(before.nodes)
        for place, index in enumerate(order):
            self._expect(self.part.nodes - {later} for later in order[place + 1 :][:_ONE_BY_ONE])
            self._accept(self.part.nodes - {index})
        for name in self.part.keep:
            self._accept(self.part.nodes, tuple(n for n in self.part.keep if n != name))
        return self.part != before
