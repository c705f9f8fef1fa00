"""Values fit the types and the quantisers that hold them. This needs only the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.classify import number_formats, saturation


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    """A value beyond its range that the outputs do not show is told in a warning."""
    if subject.not_run or subject.model.problem.build_only:
        return
    for seen in subject.seen:
        if seen.trial.expected.low_precision:
            number_formats.warn_of_ranges(seen.trial)
            yield CheckResult("passed", seen)
    saturation.warn(subject.seen[0].trial)
