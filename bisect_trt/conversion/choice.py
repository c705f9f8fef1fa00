"""The cheapest changes to a conversion that meet the user's limit.

FP32 sums come first, since the product still runs on its 16-bit kernel. Then go the nodes whose
rounding moves the outputs most for the time that they take.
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
# Rounding is spread over all nodes, and ranking each alone would take a pass of the reference.
_MOST_GROUPS = 8
_TERMS_AN_ELEMENT = 200  # A GPU multiplies about so many in the time that it moves one value.


class Chooser:
    """Adds to what is `safe` already. `facts` give the sizes, and so the costs."""

    def __init__(self, study: ConversionStudy, safe: Kept, facts: Mapping[str, Fact]) -> None:
        self._study, self._safe, self._facts = study, safe, facts
        graph = study.graph
        self._low = [graph.nodes[i].name for i in study.formats]
        self._low = [name for name in self._low if name not in safe.wide]
        self._half_sums = [
            graph.nodes[index].name
            for index, dtype in study.formats.items()
            if study.question.half_sums and dtype == np.float16
            if self._is_product(graph.nodes[index].name)
            if graph.nodes[index].name not in safe.names
        ]

    def __call__(self, samples: Sequence[int], limit: Limit) -> Kept | None:
        """None if not even FP32 throughout meets the user's limit."""
        study, kept = self._study, self._safe

        def meets(plan: Kept) -> bool:
            return limit.allows(study.loss_at_worst(plan, samples))

        if meets(kept):
            return kept
        all_sums = with_float32_sums(self._half_sums, Reason.LIMIT)
        if not meets(kept | all_sums):
            everything = kept | in_float32(self._low, Reason.LIMIT)
            if not meets(everything):
                return everything if study.limit.allows(study.loss(everything, samples)) else None
            wide = self._fewest(self._low, in_float32, kept | all_sums, samples, limit)
            kept |= in_float32(wide, Reason.LIMIT)
            if meets(kept):
                return kept
        products = [name for name in self._half_sums if name not in kept.wide]
        summed = self._fewest(products, with_float32_sums, kept, samples, limit)
        return kept | with_float32_sums(summed, Reason.LIMIT)

    def _fewest(
        self,
        names: Sequence[str],
        change: Callable[[Sequence[str], Reason], Kept],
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
                self._groups(names),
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

    def _groups(self, names: Sequence[str]) -> list[Group]:
        """Runs of neighbours, which need few Casts. Products cost far more, and so go apart."""
        groups: list[Group] = []
        for is_product in (False, True):
            alike = [name for name in names if self._is_product(name) == is_product]
            size = max(math.ceil(len(alike) / _MOST_GROUPS), 1)
            groups += [tuple(alike[at : at + size]) for at in range(0, len(alike), size)]
        return groups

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


def _members(groups: Sequence[Group]) -> list[str]:
    return [name for group in groups for name in group]
