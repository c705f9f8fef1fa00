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
    run, stretches = look.run, look.stretches
    return BeyondTolerance(
        run.trial,
        "precision",
        marked=run.observation.comparisons,
        outputs=tuple(run.model.missed(run.trial, run.observation)),
        runs_alike=run.runs_alike,
        by_rounding=look.by_rounding,
        right_stretches=len(stretches.ends) if stretches and stretches.right else 0,
    )
