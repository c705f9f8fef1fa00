"""Every check that a verdict rests on, in the order in which they run.

To add one, write a file with `check(subject, earlier)` and give it a row here. It yields a result
for each input that it applies to. `verdict.py` needs no change: any result but `passed` keeps a run
from `agree`.

A result that is `failed` makes a finding if it has a `fault`, and starts the search if its run's
outputs are wrong. Otherwise the verdict is `inconclusive`. Either way, later checks that need a
right engine are skipped. For each run in `subject.runs`, `observation.tensors` holds the engine's
values, and `trial.expected.values(names)` gives the reference's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from bisect_trt.diagnose.checks import (
    actual,
    builds,
    conversion,
    criterion,
    expected,
    flags,
    inner,
    outputs,
    quantisation,
    ranges,
    repeats,
    rounding,
    stretches,
)
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Origin, Subject

_EVERY_SUBJECT = frozenset(Origin)
# These are about the user's model and what came with it, so once is enough.
_OUR_BUILD = frozenset({Origin.OUR_BUILD})


@dataclass(frozen=True)
class Check:
    """One question that is asked of a subject. `run` also gets the results so far."""

    name: str
    run: Callable[[Subject, Sequence[CheckResult]], Iterator[CheckResult]]
    subjects: frozenset[Origin] = _EVERY_SUBJECT
    needs_right_engine: bool = False  # Left out once the engine has failed an earlier check.


CHECKS = (
    Check("builds", builds.check),
    Check("outputs", outputs.check),
    Check("repeats", repeats.check),
    Check("criterion", criterion.check),
    Check("stretches", stretches.check, needs_right_engine=True),
    Check("ranges", ranges.check, _OUR_BUILD, needs_right_engine=True),
    Check("rounding", rounding.check, needs_right_engine=True),
    Check("expected", expected.check, _OUR_BUILD),
    Check("inner", inner.check, _OUR_BUILD),
    Check("actual", actual.check, _OUR_BUILD, needs_right_engine=True),
    Check("flags", flags.check, _OUR_BUILD),
)
# These take many passes over all samples, so they wait until the engine's faults are found.
LAST_CHECKS = (
    Check("quantisation", quantisation.check, _OUR_BUILD),
    Check("conversion", conversion.check, _OUR_BUILD),
)


def run_checks(subject: Subject, table: Sequence[Check] = CHECKS) -> Iterator[CheckResult]:
    results: list[CheckResult] = []
    for check in table:
        if subject.origin not in check.subjects:
            continue
        if check.needs_right_engine and any(result.shows_symptom for result in results):
            continue
        for result in check.run(subject, tuple(results)):
            results.append(replace(result, check=check.name, subject=subject))
            yield results[-1]
