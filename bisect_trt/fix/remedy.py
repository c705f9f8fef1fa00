"""One change that may avoid a fault, and how to say it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from bisect_trt.core.experiment import Profile
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.fix.general import GENERAL, IN_FLOATS
from bisect_trt.fix.rewrites import registry

_LONGEST_LIST = 100


@dataclass(frozen=True)
class Remedy:
    kind: Literal[
        "rewrite",
        "general",
        "barrier",
        "own input",
        "float32",
        "sums",
        "output",
        "setting",
        "profile",
        "save",
    ]
    names: tuple[str, ...] = ()  # Nodes, or tensors: for a barrier, an output or annotations.
    how: str = ""  # Which rewrite, remedy or barrier, or else the words for it.
    setting: tuple[tuple[str, Any], ...] = ()  # Fields of the build configuration.
    profiles: tuple[Profile, ...] = field(default=(), compare=False)
    # For FP32, the nodes that range analysis showed to be needed. The rest may not be.
    needed: frozenset[str] = field(default=frozenset(), compare=False)
    # Why it is believed to help, whatever the whole model shows: it cured the fault's cut, or the
    # fault is a race, whose error says nothing of how many places are left.
    grounds: Literal["", "cut", "race"] = field(default="", compare=False)

    def __str__(self) -> str:
        names = short_listing(self.names)
        if self.kind == "rewrite":
            return f"rewrite {names} {registry()[self.how].TITLE}"
        if self.kind == "general":
            return GENERAL[self.how].title.format(names)
        return {
            "barrier": f"put {self.how} after {names}, to stop fusion and change no value",
            "own input": f"put {self.how} before {names}, to stop fusion and change no value",
            "float32": f"keep {names} in FP32",
            "sums": f"add up {names} in FP32",
            "output": f"add {names} to the model's outputs",
            "save": self.how,
        }.get(self.kind, f"build {self.how}")

    @property
    def keeps_interface(self) -> bool:
        """Whether the user can build and call the model as before."""
        return self.kind not in ("output", "setting", "profile")

    @property
    def cost(self) -> str:
        if self.kind == "rewrite":
            return IN_FLOATS if "MatMulInteger" in registry()[self.how].OP_TYPES else ""
        return GENERAL[self.how].cost if self.kind == "general" else ""


Plan = tuple[Remedy, ...]


def short_listing(names: Sequence[str]) -> str:
    fits = len(listing(names)) <= _LONGEST_LIST or len(names) < 2
    return listing(names) if fits else f"{names[0]} and {len(names) - 1} more"


def show_plan(plan: Sequence[Remedy]) -> str:
    return "; ".join(map(str, plan))
