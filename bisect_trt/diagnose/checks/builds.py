"""The model is valid on the input, and the engine parses, builds, starts and runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import reasons


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    if subject.not_run:
        return
    for seen in subject.seen:
        if seen.invalid or seen.observation.outcome.failed:
            yield CheckResult("failed", seen, *reasons.gives_no_values(subject, seen))
        else:
            yield CheckResult("passed", seen)
