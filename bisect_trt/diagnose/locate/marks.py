"""Chooses which tensors to mark, so that one build rules out as many suspects as it can."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from bisect_trt.graph.index import Graph

_NARROW = 4


def crossing(
    graph: Graph, order: Sequence[int], cuts: int, allowed: set[str], width: int
) -> list[str]:
    """Splits `order` evenly `cuts` times, and gives the tensors that cross each split.

    If all that cross are right, no node before the split is at fault. Where more than `width`
    cross, only the latest are taken.
    """
    useful = [p for p, index in enumerate(order) if allowed.intersection(graph.writes[index])]
    if not useful:
        return []
    splits = {useful[(len(useful) + 1) * k // (cuts + 1) - 1] for k in range(1, cuts + 1)}
    marks: list[str] = []
    for position, live in enumerate(live_tensors(graph, order, allowed)):
        if position in splits:
            marks += list(live)[-width:]
    return list(dict.fromkeys(marks))


def narrowest(graph: Graph, order: Sequence[int], windows: int, allowed: set[str]) -> list[str]:
    """In each stretch of `order`, the tensors at the split that fewest cross.

    The end of a residual block is such a place, and an engine rarely fuses across it.
    """
    best: dict[int, list[str]] = {}
    for position, live in enumerate(live_tensors(graph, order, allowed)):
        window = position * windows // len(order)
        if window not in best or len(live) <= len(best[window]):
            best[window] = list(live)
    fewest = sorted(map(len, best.values()))[len(best) // 2]
    return list(
        dict.fromkeys(name for live in best.values() if len(live) <= fewest for name in live)
    )


def live_tensors(
    graph: Graph, order: Sequence[int], allowed: set[str]
) -> Iterator[Collection[str]]:
    """After each node, the tensors that later ones still read, oldest first."""
    place = {index: position for position, index in enumerate(order)}
    live: dict[str, int] = {}
    for position, index in enumerate(order):
        for name in graph.reads[index]:
            if live.get(name) == position:
                del live[name]
        for name in filter(allowed.__contains__, graph.writes[index]):
            readers = [place[r] for r in graph.consumers.get(name, ()) if r in place]
            if readers or position + 1 == len(order):
                live[name] = max(readers, default=position)
        yield live


def dense(
    graph: Graph,
    order: Sequence[int],
    allowed: set[str],
    most: int,
    most_bytes: int,
    size: Callable[[str], int],
) -> list[str]:
    """Every tensor that these nodes touch if that fits, and otherwise as many splits as do."""
    touched = dict.fromkeys([*graph.read_by(order), *graph.written_by(order)])
    marks = sorted((name for name in touched if name in allowed), key=graph.producer.__getitem__)
    cuts = max(min(most, len(marks)) // _NARROW, 1)
    while len(marks) > most or sum(map(size, marks)) > most_bytes:
        marks = crossing(graph, order, cuts, allowed, min(_NARROW, most))
        if cuts == 1:
            break
        cuts //= 2
    return marks
