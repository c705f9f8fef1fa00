"""When the engines agree: what can be wrong all the same, and what keeps that from an `agree`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bisect_trt.diagnose.classify import number_formats, saturation
from bisect_trt.diagnose.classify.export import compare_expected
from bisect_trt.diagnose.classify.lost_digits import lost_digits, ruined
from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reproduce.closer_look import CloserLook
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.diagnose.reproduce.shapes import warn_if_rows_mix
from bisect_trt.experiment import Status
from bisect_trt.thresholds import NOTABLE_ERROR


@dataclass(frozen=True, eq=False)
class BeyondTolerance(Fault):
    """The user's criterion fails, and no node is shown to be wrong."""

    outputs: tuple[str, ...] = ()
    by_rounding: bool = False  # A rounded run of the reference fails it too.
    right_stretches: int = 0  # How many there are, if all are right.


def beyond_tolerance(look: CloserLook) -> BeyondTolerance:
    seen, stretches = look.seen, look.stretches
    return BeyondTolerance(
        seen.trial,
        "precision",
        seen=seen.observation.comparisons,
        outputs=tuple(seen.model.missed(seen.trial, seen.observation)),
        by_rounding=look.by_rounding,
        right_stretches=len(stretches.ends) if stretches and stretches.right else 0,
    )


def faults_despite(seen: list[Reproduction]) -> Iterator[Fault]:
    """The first fault that both engines share. The warnings need only the reference."""
    for each in seen:
        number_formats.warn_of_ranges(each.trial)
    saturation.warn(seen[0].trial)
    if seen[0].observation.outcome.status is Status.BUILT:
        return
    warn_if_rows_mix(seen)
    for each in seen:
        fault: Fault | None = compare_expected(each)
        fault = fault and (saturation.behind(fault) or fault)
        if (
            not fault
            and each.acceptable is None
            and (names := ruined(each.observation.comparisons))
        ):
            fault = lost_digits(each.trial, each.observation, names)
        if fault:
            yield fault
            return


def check(seen: list[Reproduction], looks: list[CloserLook]) -> None:
    """Raises InconclusiveError unless these runs are enough to say `agree`."""
    problem, listener = seen[0].model.problem, seen[0].trial.listener
    for each in seen:
        vouched = {name for look in looks if look.seen is each for name in look.vouched}
        for name in (name for name in each.unjudged if name not in vouched):
            listener.compared(each.observation.comparisons)
            raise stops.unjudged(name, each.observation.comparisons[name])
        if each.observation.symptom:
            listener.warn(notes.PASSES_BEYOND_ROUNDING)
    for look in looks:
        observation = look.seen.observation
        if look.wrong_ends and observation.doubtful and look.seen.acceptable is None:
            listener.compared(observation.comparisons)
            name, found = next(iter(observation.doubtful.items()))
            raise stops.fault_or_rounding(name, found, look.wrong_ends[0])
    errors = [found.error for each in seen for found in each.observation.comparisons.values()]
    if not errors:
        raise stops.no_tensor_output()
    if problem.unhonoured:
        raise stops.build_lacks(problem.unhonoured)
    if max(errors) > NOTABLE_ERROR:
        listener.warn(notes.notable_error(max(errors)))
    if all(sample.random for sample in problem.samples):
        listener.warn(notes.RANDOM_INPUT)
