"""Rounding, though it is no fault of the engine's, leaves the outputs of some use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Origin, Subject
from bisect_trt.diagnose.classify.lost_digits import (
    LostDigits,
    lost_digits,
    magnified_rounding,
    ruined,
)
from bisect_trt.diagnose.explain import notes, reasons
from bisect_trt.diagnose.locate.stretches import Growth
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.thresholds import NOTABLE_ERROR


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    for run in subject.that_ran():
        if run.criterion is not Criterion.NOT_APPLIED:
            continue  # The user's criterion says what is of use.
        found = run.observation.comparisons
        uncured = [name for name in subject.ruined if found[name].error > NOTABLE_ERROR]
        if uncured and not subject.model.problem.held_to_float:
            yield CheckResult("failed", run, reasons.ruined_by_rounding(run, uncured))
            return
        growth = next((r.growth for r in earlier if r.run is run and r.growth), None)
        if subject.origin is Origin.OUR_BUILD and (fault := _ruinous_rounding(run, growth)):
            reason = reasons.ruined_by_rounding(run, fault.outputs)
            yield CheckResult("failed", run, reason, fault=fault)
            return
        if growth:
            run.trial.listener.note(notes.rounding_grows(growth))
        yield CheckResult("passed", run)


def _ruinous_rounding(run: ModelRun, growth: Growth | None) -> LostDigits | None:
    """The fault, if rounding alone ruins an output.

    In a 16-bit type, the same model in FP32 shows that rounding is the cause. In FP32, the evidence
    is that every stretch is right.
    """
    trial, observation = run.trial, run.observation
    if run.void or not (outputs := ruined(observation.comparisons)):
        return None
    if fault := lost_digits(trial, observation, outputs):
        return replace(fault, growth=growth)
    if growth and not run.model.problem.held_to_float:
        return magnified_rounding(trial, observation, growth)
    return None
