"""The nodes that are spared the 16-bit type, and why."""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from bisect_trt.graph.precision import Divisors


class Reason(enum.Enum):
    """The values are those of the findings file."""

    GUARD = "guard"
    MASK = "mask"
    POSITION = "position"
    RANGE = "range"
    SCORES = "scores"
    SPEED = "speed"
    LIMIT = "limit"
    FAULT = "fault"
    REMEDY = "remedy"


@dataclass(frozen=True, eq=False)
class Kept:
    """The nodes whose results are FP32, by name. No node is in two of these."""

    wide: Mapping[str, Reason] = field(default_factory=dict)  # In FP32 throughout.
    # Products that read 16-bit operands, and add up in FP32.
    summed: Mapping[str, Reason] = field(default_factory=dict)
    # Products in FP16 whose operands are divided, and whose results are multiplied back.
    scaled: Mapping[str, Divisors] = field(default_factory=dict)

    @property
    def reasons(self) -> dict[str, Reason]:
        return {**self.wide, **self.summed, **dict.fromkeys(self.scaled, Reason.RANGE)}

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.reasons)

    def among(self, names: Container[str]) -> Kept:
        return Kept(
            {name: why for name, why in self.wide.items() if name in names},
            {name: why for name, why in self.summed.items() if name in names},
            {name: divisors for name, divisors in self.scaled.items() if name in names},
        )

    def __bool__(self) -> bool:
        return bool(self.reasons)

    def __or__(self, other: Kept) -> Kept:
        """A node gets the more exact of two treatments, and else keeps its first reason."""
        wide = {**other.wide, **self.wide}
        summed = {n: why for n, why in {**other.summed, **self.summed}.items() if n not in wide}
        scaled = {**other.scaled, **self.scaled}
        return Kept(wide, summed, {n: scaled[n] for n in scaled if n not in wide | summed})


def in_float32(names: Iterable[str], reason: Reason) -> Kept:
    return Kept(wide=dict.fromkeys(names, reason))


def with_float32_sums(names: Iterable[str], reason: Reason) -> Kept:
    return Kept(summed=dict.fromkeys(names, reason))
