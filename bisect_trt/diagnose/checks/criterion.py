"""The outputs of every run pass the user's own tolerance or judge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import reasons
from bisect_trt.diagnose.reproduce.criterion import Criterion


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    for seen in subject.that_ran():
        if seen.criterion is Criterion.MET:
            yield CheckResult("passed", seen)
        elif seen.criterion is Criterion.MISSED:
            yield CheckResult("failed", seen, *reasons.wrong_outputs(subject, seen))
