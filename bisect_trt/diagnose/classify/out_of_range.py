"""A sample that a 16-bit type cannot compute, as the reference shows with no engine."""

from __future__ import annotations

from dataclasses import dataclass

from bisect_trt.diagnose.classify import number_formats
from bisect_trt.diagnose.classify.lost_digits import ruined
from bisect_trt.diagnose.classify.overflows import forced_by_range, in_own_types
from bisect_trt.diagnose.fault import Cause, Fault
from bisect_trt.quantisation.loss import loss_of
from bisect_trt.thresholds import NOTABLE_ERROR
from bisect_trt.trial import Trial


@dataclass(frozen=True, eq=False)
class OutOfRange(Fault):
    """Its observation is of the reference, with every node held to its type."""

    sample: str = ""
    causes: tuple[Cause, ...] = ()


def out_of_range(trial: Trial, sample: str) -> OutOfRange | None:
    """None if the outputs survive, as they do an overflow that only feeds a Tanh."""
    overflows = number_formats.overflows(trial)
    held, right = trial.expected.in_own_types(frozenset()), trial.expected.survey.tensors
    if not overflows and held.keys() >= right.keys() and loss_of(right, held).error < NOTABLE_ERROR:
        return None  # That spares the envelope.
    observed = in_own_types(trial, set())
    if not observed.symptom and not (overflows and ruined(observed.comparisons)):
        return None

    forced = forced_by_range([trial])
    causes = [cause for cause in overflows if cause.node in forced] or overflows
    causes = causes or [c for c in number_formats.clamped_constants(trial) if c.node in forced]
    causes = causes or number_formats.underflows(trial)[:1]
    nodes = frozenset(cause.node for cause in causes)
    cured = bool(nodes) and nodes <= forced and not in_own_types(trial, forced).symptom
    return OutOfRange(
        trial,
        "precision",
        nodes,
        cured,
        observed,
        cause=causes[0] if causes else None,
        engine_ran=False,
        sample=sample,
        causes=tuple(causes),
    )
