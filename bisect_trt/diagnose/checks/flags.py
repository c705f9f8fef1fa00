"""Our build has every flag of the user's that could change the result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import reasons


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    problem = subject.model.problem
    if problem.unhonoured and not problem.engine_file:  # That file has them all, and is checked.
        yield CheckResult("not done", None, *reasons.build_lacks(problem))
