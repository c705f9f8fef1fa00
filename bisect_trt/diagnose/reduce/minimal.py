"""Finds a subset from which nothing can be dropped. Assumes nothing about larger sets.

Invariant: the set in hand has been seen to hold.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def minimal_subset(items: Sequence[Item], holds: Callable[[list[Item]], bool]) -> list[Item]:
    """`items` holds and the empty set does not. One needed item takes about 1.5·log2(n) calls."""
    kept = list(items)
    chunk = (len(kept) + 1) // 2
    while len(kept) > 1:
        for start in reversed(range(0, len(kept), chunk)):
            rest = kept[:start] + kept[start + chunk :]
            if rest and holds(rest):
                kept = rest
                chunk = min(chunk, (len(kept) + 1) // 2)
                break
        else:
            if chunk == 1:
                break
            chunk = (chunk + 1) // 2
    return kept
