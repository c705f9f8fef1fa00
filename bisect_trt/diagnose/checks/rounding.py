"""Rounding, though it is no fault of the engine's, leaves the outputs of some use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Origin, Subject
from bisect_trt.diagnose.classify.lost_digits import lost_digits, ruined
from bisect_trt.diagnose.explain import reasons
from bisect_trt.thresholds import NOTABLE_ERROR


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    for seen in subject.that_ran():
        if seen.acceptable is not None:
            continue  # The user's criterion says what is of use.
        found = seen.observation.comparisons
        uncured = [name for name in subject.ruined if found[name].error > NOTABLE_ERROR]
        if uncured and not subject.model.problem.held_to_float:
            yield CheckResult("failed", seen, reasons.ruined_by_rounding(seen, uncured))
            return
        if subject.origin is Origin.OUR_BUILD and (names := ruined(found)):
            if fault := lost_digits(seen.trial, seen.observation, names):
                reason = reasons.ruined_by_rounding(seen, names)
                yield CheckResult("failed", seen, reason, fault=fault)
                return
        yield CheckResult("passed", seen)
