"""Shrinks a failing set of nodes until none can be removed.

Invariant: the part in hand has been seen to fail. Passes only propose smaller parts, and one gate
accepts them, so a failure that is not monotone can cost minimality but never truth.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from bisect_trt.graph.index import Graph, spread

_ONE_BY_ONE = 4


@dataclass(frozen=True)
class Part:
    nodes: frozenset[int]
    keep: tuple[str, ...] = ()  # Stay outputs even where a node of the part reads them.


# The part's outputs that are wrong, which may be none if it fails outright. None if it passes.
Fails = Callable[[Part], Collection[str] | None]


def shrink(
    graph: Graph, part: Part, fails: Fails, wrong: Collection[str] = (), thrifty: bool = False
) -> Part:
    """`thrifty` takes it that pieces of a part that passed would pass too."""
    return _Shrinker(graph, part, fails, wrong, thrifty).run()


class _Shrinker:
    def __init__(
        self, graph: Graph, part: Part, fails: Fails, wrong: Collection[str], thrifty: bool
    ) -> None:
        self.graph = graph
        self.part = part
        self.wrong = wrong
        self._fails = fails
        self._thrifty = thrifty
        self._passed: list[Part] = []

    def run(self) -> Part:
        self._keep_what_feeds_the_error()
        self._trim(from_end=True)
        self._trim(from_end=False)
        chunk = len(self.part.nodes) // 2
        while len(self.part.nodes) > 2 * _ONE_BY_ONE and chunk > 1:
            order = self._order()
            for start in range(0, len(order), chunk):
                self._accept(self.part.nodes.difference(order[start : start + chunk]))
            chunk = min(chunk, len(self.part.nodes)) // 2
        while self._drop_one():
            pass
        return self.part

    def _accept(self, nodes: Iterable[int], keep: tuple[str, ...] | None = None) -> bool:
        chosen = frozenset(nodes)
        kept = self.part.keep if keep is None else keep
        trial = Part(chosen, tuple(n for n in kept if self.graph.producer.get(n) in chosen))
        if not chosen or trial == self.part or self._known_to_pass(trial):
            return False
        wrong = self._fails(trial)
        if wrong is None:
            self._passed.append(trial)
            return False
        self.part, self.wrong = trial, wrong
        return True

    def _known_to_pass(self, trial: Part) -> bool:
        if trial in self._passed:
            return True
        pieces = self._pieces(trial.nodes) if self._thrifty and self._passed else []
        return (
            len(pieces) > 1
            and not trial.keep
            and all(any(piece <= other.nodes for other in self._passed) for piece in pieces)
        )

    def _pieces(self, nodes: frozenset[int]) -> list[set[int]]:
        left, pieces = set(nodes), []
        while left:
            pieces.append(
                spread([min(left)], lambda i: nodes.intersection(self.graph.neighbours(i)))
            )
            left -= pieces[-1]
        return pieces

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

    def _trim(self, from_end: bool) -> None:
        """Binary search for the most nodes that one end can lose."""
        order = self._order()[:: -1 if from_end else 1]
        if len(order) <= _ONE_BY_ONE:
            return
        can, cannot = 0, len(order)
        while cannot - can > 1:
            middle = (can + cannot) // 2
            if self._accept(order[middle:]):
                can = middle
            else:
                cannot = middle

    def _drop_one(self) -> bool:
        graph, nodes, keep = self.graph, self.part.nodes, self.part.keep

        def splits(index: int) -> bool:
            return len(self._pieces(nodes - {index})) > 1

        if any(self._accept(nodes - {index}) for index in sorted(nodes, key=splits)):
            return True
        read = set(graph.read_by(nodes))
        return any(
            self._accept(nodes, tuple(other for other in keep if other != name))
            for name in keep
            if name in read
        )
