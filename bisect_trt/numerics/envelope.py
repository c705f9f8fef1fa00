"""How far healthy rounding moves a tensor, summarised from perturbed runs of the reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.distance import distance, misplaced
from bisect_trt.numerics.rounding import is_float


@dataclass(frozen=True, eq=False)
class Envelope:
    bulk: float = 0.0
    worst: float = 0.0
    # The same two when every decision close to a tie or a threshold goes the other way.
    pushed_bulk: float = 0.0
    pushed_worst: float = 0.0
    flips: np.ndarray | None = None  # Integers that rounding changes; floats it makes non-finite.
    unseen_flips: int = 0  # How many more flips another run may be expected to show.
    unstable: bool = False  # Rounding changes its shape, or makes it impossible to compute.


def summarise(
    reference: np.ndarray,
    rounded: Sequence[np.ndarray | None],
    pushed: Sequence[np.ndarray | None],
) -> Envelope:
    def usable(runs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        return [run for run in runs if run is not None and run.shape == reference.shape]

    unstable = len(usable([*rounded, *pushed])) < len(rounded) + len(pushed)
    trials, pushes = usable(rounded), usable(pushed)
    if not is_float(reference.dtype):
        counts = sum((run != reference for run in trials), np.zeros(reference.shape, np.uint8))
        certain = np.zeros(reference.shape, bool)
        for run in pushes:
            certain |= run != reference
        # Good-Turing: flips seen in just one run tell how many a new run would add.
        once = int(((counts == 1) & ~certain).sum())
        unseen = math.ceil(10 * once / max(len(trials), 1))
        return Envelope(flips=certain | (counts > 0), unseen_flips=unseen, unstable=unstable)

    near = [distance(reference, run) for run in trials]
    far = [distance(reference, run) for run in pushes]
    flips = None
    for run, moved in zip((*trials, *pushes), (*near, *far), strict=True):
        if moved.misplaced:
            flips = misplaced(reference, run) | (False if flips is None else flips)
    return Envelope(
        bulk=math.sqrt(sum(moved.bulk**2 for moved in near) / max(len(near), 1)),
        worst=max((moved.worst for moved in near), default=0.0),
        pushed_bulk=max((moved.bulk for moved in far), default=0.0),
        pushed_worst=max((moved.worst for moved in far), default=0.0),
        flips=flips,
        unstable=unstable,
    )
