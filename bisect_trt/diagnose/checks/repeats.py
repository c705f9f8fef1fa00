"""The engine gives the same when it is run, or built, again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import reasons


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    for seen in subject.that_ran():
        if seen.apart or (seen.rate and seen.bad):
            yield CheckResult("failed", seen, *reasons.runs_differ(subject, seen))
        elif seen.runs > 1:
            yield CheckResult("passed", seen)
