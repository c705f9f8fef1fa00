"""What the engine or the reference is busy with, for the progress line."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# The first two are the engine's. The reference computes right values, the envelope of rounding, or
# the values with every node held to its type.
Work = Literal["build", "run", "values", "envelope", "narrow"]


@dataclass(eq=False)
class Task:
    """One piece of work that is under way."""

    work: Work
    began: float  # In seconds of the run.
    nodes: int = 0  # How many the reference has to compute.
    done: int = 0
