"""The lines of a finding's proof. A finding that is not proven must have one that is lacking."""

from __future__ import annotations

from bisect_trt.core.findings import Evidence
from bisect_trt.diagnose.fault import Fault


def confirmed(check: str, detail: str) -> Evidence:
    return Evidence(check, holds=True, detail=detail)


def lacking(check: str, detail: str) -> Evidence:
    """A check that stands between a finding and its proof. `detail` says what is missing."""
    return Evidence(check, holds=False, detail=detail)


NEAR_NOISE = lacking("clear_of_noise", "the error is not clearly larger than rounding noise")


def engines_agree(fault: Fault) -> Evidence:
    if not fault.engine_ran:
        return confirmed("reference_differs", "the reference alone shows it, with no engine")
    return confirmed("engines_agree", "the engine matches the reference")
