"""No node has a fault that the outputs are too noisy, or too coarse, to show."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from bisect_trt.core.findings import Reach, finite_or_none
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import reasons
from bisect_trt.diagnose.locate.stretches import Stretches, can_hide_a_large_fault, growth_of
from bisect_trt.diagnose.reproduce.closer_look import (
    look_closer,
    reach_of_outputs,
)
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.thresholds import WANTED_REACH


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    if subject.own_nodes is None:
        return
    for run in _inputs_to_check(subject):
        look = look_closer(subject.own_nodes(run))
        if (stretches := look.stretches) is None:
            continue  # The whole model is one stretch.
        if stretches.outcome.failed:
            yield CheckResult("not done", run, *reasons.marks_fail(stretches.outcome))
            return
        if look.wrong_ends or look.suspect():
            yield CheckResult("failed", run, *reasons.wrong_stretches(look), look=look)
            return
        growth = None
        if stretches.right and run.observation.doubtful:
            growth = growth_of(stretches)
        yield CheckResult("passed", run, reach=_reach(stretches), growth=growth)


def _inputs_to_check(subject: Subject) -> list[ModelRun]:
    """The inputs on which noisy outputs could hide a fault.

    Large inputs of our own making are costly, so one counts only if it is the furthest off or has
    an output that is beyond judging.
    """
    ran = [
        each
        for each in subject.that_ran()
        if each.criterion is Criterion.NOT_APPLIED and not each.void
    ]
    ran = [each for each in ran if each.observation.comparisons]
    noisy = list(filter(_can_hide_a_fault, ran))
    noisy.sort(key=_clearly_further_off)
    return noisy[:1] + [each for each in noisy[1:] if _is_worth_a_look(each)]


def _can_hide_a_fault(run: ModelRun) -> bool:
    is_noisy = reach_of_outputs(run) > WANTED_REACH or not run.runs_alike
    return is_noisy or can_hide_a_large_fault(run.trial)


def _is_worth_a_look(run: ModelRun) -> bool:
    return run.setup.origin is None or bool(run.unjudged) or run.trial.expected.cheap


def _clearly_further_off(run: ModelRun) -> float:
    """A sort key that puts the worst input first.

    It is coarse, so that among healthy inputs the user's first, which is the cheapest, stays first.
    """
    return -math.floor(4 * run.observation.severity[1])


def _reach(stretches: Stretches) -> Reach:
    # A decision on the engine's own values is exact, but for near ties.
    ends = [end for end in stretches.ends.values() if not (end.right and end.reach == math.inf)]
    reaches = sorted(end.reach for end in ends if end.reach) or [math.inf]
    typical, worst = finite_or_none(reaches[len(reaches) // 2]), finite_or_none(reaches[-1])
    return Reach(typical, worst, None, len(stretches.ends), 0)
