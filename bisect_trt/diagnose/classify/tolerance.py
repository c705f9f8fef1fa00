"""Outputs that miss the user's criterion, where no node is shown to be wrong."""

from __future__ import annotations

from dataclasses import dataclass

from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reproduce.closer_look import CloserLook


@dataclass(frozen=True, eq=False)
class BeyondTolerance(Fault):
    outputs: tuple[str, ...] = ()
    by_rounding: bool = False  # A rounded run of the reference fails it too.
    runs_alike: bool = True
    right_stretches: int = 0  # How many there are, if all are right.


def beyond_tolerance(look: CloserLook) -> BeyondTolerance:
    seen, stretches = look.seen, look.stretches
    return BeyondTolerance(
        seen.trial,
        "precision",
        seen=seen.observation.comparisons,
        outputs=tuple(seen.model.missed(seen.trial, seen.observation)),
        runs_alike=seen.runs_alike,
        by_rounding=look.by_rounding,
        right_stretches=len(stretches.ends) if stretches and stretches.right else 0,
    )
