"""Chooses which tensors to mark, so that one build rules out as many suspects as it can."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bisect_trt.graph.index import Graph

_NARROW = 4


def crossing(
    graph: Graph, order: Sequence[int], cuts: int, allowed: set[str], width: int
) -> list[str]:
    """Splits `order` evenly `cuts` times, and gives the tensors that cross each split.

    If all that cross are right, no node before the split is at fault. Where more than `width`
    cross, only the latest are taken.
    """
    place = {index: position for position, index in enumerate(order)}
    useful = [p for p, index in enumerate(order) if allowed.intersection(graph.writes[index])]
    if not useful:
        return []
    splits = {useful[(len(useful) + 1) * k // (cuts + 1) - 1] for k in range(1, cuts + 1)}
    live: dict[str, int] = {}
    marks: list[str] = []
    for position, index in enumerate(order):
        for name in graph.reads[index]:
            if live.get(name) == position:
                del live[name]
        for name in filter(allowed.__contains__, graph.writes[index]):
            readers = [place[r] for r in graph.consumers.get(name, ()) if r in place]
            live[name] = max(readers, default=position + 1)
        if position in splits:
            marks += list(live)[-width:]
    return list(dict.fromkeys(marks))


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
