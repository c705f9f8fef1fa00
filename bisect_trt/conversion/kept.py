"""The nodes that are spared the 16-bit type, and why."""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field


class Reason(enum.Enum):
    """The values are those of the findings file."""

    GUARD = "guard"
    MASK = "mask"
    POSITION = "position"
    RANGE = "range"
    SCORES = "scores"
    LIMIT = "limit"
    FAULT = "fault"


@dataclass(frozen=True, eq=False)
class Kept:
    """By node name. No node is in both."""

    wide: Mapping[str, Reason] = field(default_factory=dict)  # In FP32 throughout.
    # Products that read 16-bit operands, and add up in FP32.
    summed: Mapping[str, Reason] = field(default_factory=dict)

    @property
    def names(self) -> frozenset[str]:
        return frozenset((*self.wide, *self.summed))

    def among(self, names: Container[str]) -> Kept:
        return Kept(
            {name: why for name, why in self.wide.items() if name in names},
            {name: why for name, why in self.summed.items() if name in names},
        )

    def __bool__(self) -> bool:
        return bool(self.wide or self.summed)

    def __or__(self, other: Kept) -> Kept:
        """A node keeps its first reason, and FP32 throughout wins over FP32 sums."""
        wide = {**other.wide, **self.wide}
        summed = {**other.summed, **self.summed}
        return Kept(wide, {name: why for name, why in summed.items() if name not in wide})


def in_float32(names: Iterable[str], reason: Reason) -> Kept:
    return Kept(wide=dict.fromkeys(names, reason))


def with_float32_sums(names: Iterable[str], reason: Reason) -> Kept:
    return Kept(summed=dict.fromkeys(names, reason))
