"""The model is valid on the input, and the engine parses, builds, starts and runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import reasons


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    if subject.not_run:
        return
    for run in subject.runs:
        if run.invalid or run.observation.outcome.failed:
            yield CheckResult("failed", run, *reasons.gives_no_values(subject, run))
        else:
            yield CheckResult("passed", run)
