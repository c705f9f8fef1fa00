"""The engine gives the same when it is run, or built, again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import reasons


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    for run in subject.that_ran():
        if run.apart or (run.rate and run.bad):
            yield CheckResult("failed", run, *reasons.runs_differ(subject, run))
        elif run.times_run > 1:
            yield CheckResult("passed", run)
