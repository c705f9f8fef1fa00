"""The cheapest changes to a conversion that meet the user's limit.

Nodes that are no products come first, since the engine fuses them and FP32 costs them little. Then
come FP32 sums, and last whole products. Within each, those go that move the outputs most for the
time that they take.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bisect_trt.conversion.guards import shape_of
from bisect_trt.conversion.kept import Kept, Reason, in_float32, with_float32_sums
from bisect_trt.conversion.study import ConversionStudy
from bisect_trt.numerics import noise
from bisect_trt.numerics.evaluation import Fact
from bisect_trt.quantisation.loss import Limit
from bisect_trt.quantisation.ranking import fewest

Group = tuple[str, ...]
Change = Callable[[Sequence[str], Reason], Kept]
# Rounding is spread over all nodes, and ranking each alone would take a pass of the reference.
_MOST_GROUPS = 12
_TERMS_AN_ELEMENT = 200  # A GPU multiplies about so many in the time that it moves one value.


class Chooser:
    """Adds to what is `safe` already. `facts` give the sizes, and so the costs."""

    def __init__(self, study: ConversionStudy, safe: Kept, facts: Mapping[str, Fact]) -> None:
        self._study, self._safe, self._facts = study, safe, facts
        low = {study.graph.nodes[index].name: dtype for index, dtype in study.formats.items()}
        products = [name for name in low if self._is_product(name) and name not in safe.wide]
        others = [name for name in low if not self._is_product(name) and name not in safe.wide]
        half_sums = [
            name
            for name in products
            if study.question.half_sums and low[name] == np.float16 and name not in safe.summed
        ]
        self._steps: list[tuple[Change, Sequence[str]]] = [
            (in_float32, others),
            (with_float32_sums, half_sums),
            (in_float32, products),
        ]

    def __call__(self, samples: Sequence[int], limit: Limit) -> Kept | None:
        """None if not even FP32 throughout meets the user's limit.

        Takes whole steps until the limit is met, and then trims each, the dearest first.
        """
        study = self._study

        def meets(plan: Kept) -> bool:
            return limit.allows(study.loss_at_worst(plan, samples))

        plans = [self._safe]  # With none of the steps, with one, and so on.
        for change, names in self._steps:
            if meets(plans[-1]):
                break
            plans.append(plans[-1] | change(names, Reason.LIMIT))
        if not meets(plans[-1]):
            return plans[-1] if study.limit.allows(study.loss(plans[-1], samples)) else None

        needed = Kept()
        for (change, names), before in reversed(list(zip(self._steps, plans[:-1], strict=False))):
            base = before | needed
            if not meets(base):
                left = [name for name in names if name not in needed.wide]
                needed |= change(self._fewest(left, change, base, samples, limit), Reason.LIMIT)
        return self._safe | needed

    def _fewest(
        self,
        names: Sequence[str],
        change: Change,
        base: Kept,
        samples: Sequence[int],
        limit: Limit,
    ) -> Sequence[str]:
        """Finds the fewest groups. While they hold few of the nodes, it looks inside them."""
        study = self._study

        def changed(groups: Sequence[Group]) -> Kept:
            return base | change(_members(groups), Reason.LIMIT)

        def effect_without(gone: Sequence[Group]) -> Callable[[Sequence[Group]], float]:
            effect = study.effect_on_worst(changed(gone), samples)
            return lambda groups: effect(_members(groups))

        while len(names) > 1:
            needed = fewest(
                _groups(names),
                effect_without,
                lambda gone: study.loss_at_worst(changed(gone), samples),
                limit,
                cost=lambda group: sum(map(self._cost, group)),
            )
            chosen, before = set(_members(needed.items)), len(names)
            names = [name for name in names if name in chosen]
            if 2 * len(names) > before or all(len(group) == 1 for group in needed.items):
                break
        return names

    def _is_product(self, name: str) -> bool:
        graph = self._study.graph
        return graph.nodes[graph.index[name]].op_type in noise.PRODUCTS

    def _cost(self, name: str) -> float:
        graph = self._study.graph
        node = graph.nodes[graph.index[name]]
        elements = max(math.prod(shape_of(graph, self._facts, node.output[0])), 1)
        shapes = [shape_of(graph, self._facts, each) for each in node.input if each]
        if self._is_product(name) and all(shapes[:2]):
            return elements * (1 + noise.terms_of(node, shapes) / _TERMS_AN_ELEMENT)
        return elements


def _groups(names: Sequence[str]) -> list[Group]:
    """Runs of neighbours, which need few Casts."""
    size = math.ceil(len(names) / _MOST_GROUPS)
    return [tuple(names[at : at + size]) for at in range(0, len(names), size)]


def _members(groups: Sequence[Group]) -> list[str]:
    return [name for group in groups for name in group]
