"""`--actual`: the outputs of the user's own application are right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.classify.caller import find_mistake
from bisect_trt.diagnose.explain import reasons
from bisect_trt.diagnose.explain.actual import unexplained, without_a_run
from bisect_trt.diagnose.reproduce.criterion import Criterion


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    if (actual := subject.actual) is None:
        return
    inquiry = find_mistake(actual)
    if not any(subject.that_ran()):
        said = without_a_run(actual, inquiry, reasons.not_run(subject))
    elif actual.passes and not inquiry.fault:
        yield CheckResult("passed", actual.ours)
        return
    else:
        said = unexplained(actual, inquiry)
    if inquiry.fault or actual.state == "fault" or actual.criterion is Criterion.MISSED:
        yield CheckResult("failed", actual.ours, *said, fault=inquiry.fault)
    else:
        yield CheckResult("not done", actual.ours, *said)
