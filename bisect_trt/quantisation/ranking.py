"""Ranks quantisers by their effect on the outputs, and finds the fewest that must go.

A group's effect is the error at the outputs when it alone is quantised. Rounding errors are about
independent, so squared effects about add up, and no member does more than its group. The worst
group is halved until it is one quantiser, and harmless halves are never opened: a few culprits
among n take a few times log2(n) runs.

Those sums only steer the search. Invariant: a set is returned once it was seen to meet the limit.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from bisect_trt.quantisation.loss import Limit, Loss

Item = TypeVar("Item", bound=Hashable)
Effect = Callable[[Sequence[Item]], float]
_LARGEST = 1e3  # Stands for NaN or infinity, which would not add up.
_ADDITIVE_BELOW = 0.5  # Larger errors saturate, so one half says nothing of the other.
_EACH_TRIED_UP_TO = 8  # In a larger set, only those are put back that the sums leave room for.


class EffectQueue(Generic[Item]):
    """Gives out items by squared effect for their cost, and measures only what that takes."""

    def __init__(
        self, items: Sequence[Item], effect: Effect[Item], cost: Callable[[Item], float]
    ) -> None:
        """`items` come likeliest first, so that the harmless ones share a half."""
        self.effects: dict[Item, float] = {}  # Of those that were measured alone.
        self._effect, self._cost = effect, cost
        self._groups: list[tuple[float, int, float, Sequence[Item]]] = []
        self._order = itertools.count()
        self._push(items, self._measure(items))

    @property
    def rest(self) -> float:
        """An estimate for all that have not been given out."""
        return math.hypot(*(effect for _, _, effect, _ in self._groups))

    def pop(self) -> Item:
        while True:
            _, _, effect, group = heapq.heappop(self._groups)
            if len(group) > 1:
                self._halve(group, effect)
            elif group[0] in self.effects:
                return group[0]
            else:
                self._push(group, self._measure(group))

    def _halve(self, group: Sequence[Item], effect: float) -> None:
        likely, unlikely = group[: len(group) // 2], group[len(group) // 2 :]
        part = self._measure(unlikely)
        self._push(unlikely, part)
        if part < effect / 10 or (part < effect * 0.7 and effect < _ADDITIVE_BELOW):
            self._push(likely, math.sqrt(effect**2 - part**2))
        else:
            self._push(likely, self._measure(likely))

    def _measure(self, group: Sequence[Item]) -> float:
        effect = min(self._effect(group), _LARGEST)
        if len(group) == 1:
            self.effects[group[0]] = effect
        return effect

    def _push(self, group: Sequence[Item], effect: float) -> None:
        worth = effect**2 / min(map(self._cost, group))
        heapq.heappush(self._groups, (-worth, next(self._order), effect, group))


@dataclass(frozen=True, eq=False)
class Removal(Generic[Item]):
    items: list[Item]  # In the order of the ranking.
    effects: dict[Item, float]
    each_needed: bool  # With any one of them put back, the limit was seen to fail.


def fewest(
    items: Sequence[Item],
    effect_without: Callable[[Sequence[Item]], Effect[Item]],
    loss_without: Callable[[Sequence[Item]], Loss],
    limit: Limit,
    cost: Callable[[Item], float] = lambda _: 1.0,
) -> Removal[Item]:
    """The limit fails with all the items and holds with none.

    `effect_without` gives a measure of effect on the samples that are worst without those items.
    """
    ranking = EffectQueue(items, effect_without([]), cost)
    effects: dict[Item, float] = {}
    removed: list[Item] = []
    too_few = 0
    # The worst samples overstate the error, so the first look is taken a little early.
    look_below = math.inf if limit.max_error is None else 1.25 * limit.max_error
    while len(removed) < len(items):
        removed.append(ranking.pop())
        if ranking.rest > look_below and len(removed) > 2:
            continue
        loss = loss_without(removed)
        if limit.allows(loss):
            break
        too_few = len(removed)
        if loss.error > 3 * ranking.rest and len(removed) < len(items):
            effects.update(ranking.effects)  # What is left shows on other samples.
            left = [item for item in items if item not in removed]
            ranking = EffectQueue(left, effect_without(removed), cost)
        by_error = limit.max_error is not None and loss.error > limit.max_error
        share = (limit.max_error or 0) / min(loss.error, _LARGEST) if by_error else 0.8
        look_below = ranking.rest * share * (1.25 if len(removed) <= 2 else 1.0)
    effects.update(ranking.effects)

    while len(removed) - too_few > 1:
        middle = (too_few + len(removed)) // 2
        if limit.allows(loss_without(removed[:middle])):
            del removed[middle:]
        else:
            too_few = middle
    removed = _put_back(removed, effects, loss_without, limit)
    return Removal(removed, effects, len(removed) <= _EACH_TRIED_UP_TO)


def _put_back(
    removed: list[Item],
    effects: dict[Item, float],
    loss_without: Callable[[Sequence[Item]], Loss],
    limit: Limit,
) -> list[Item]:
    """Drops the items that the limit does not need removed, least harmful first."""
    while True:
        before = len(removed)
        for item in sorted(removed, key=effects.__getitem__):
            hope = math.hypot(loss_without(removed).error, effects[item])
            hopeless = limit.max_error is not None and hope > limit.max_error
            if hopeless and len(removed) > _EACH_TRIED_UP_TO:
                continue
            rest = [other for other in removed if other != item]
            if rest and limit.allows(loss_without(rest)):
                removed = rest
        if len(removed) == before:
            return removed
