"""The outputs of every run pass the user's own tolerance or judge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import reasons
from bisect_trt.diagnose.reproduce.criterion import Criterion


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    for run in subject.that_ran():
        if run.criterion is Criterion.MET:
            yield CheckResult("passed", run)
        elif run.criterion is Criterion.MISSED:
            yield CheckResult("failed", run, *reasons.wrong_outputs(subject, run))
