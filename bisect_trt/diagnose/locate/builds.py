"""Sets a wrong build of a model beside right ones, where the builder picks tactics by timing.

Invariant: built from the wrong build's timing cache the model is wrong again, and built from a
right one's it is right. Without that, the fault does not follow the tactics.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bisect_trt.core.experiment import Form, Layer, Outcome, Status
from bisect_trt.core.findings import Rate
from bisect_trt.diagnose.locate.layers import counterparts, pick_of, picks_of
from bisect_trt.diagnose.locate.pieces import explaining_piece
from bisect_trt.numerics.compare import State
from bisect_trt.numerics.symptom import Match
from bisect_trt.thresholds import REBUILDS_OF_A_CUT, REBUILDS_OF_A_MODEL
from bisect_trt.trial import Observation, Repeats, Trial, flaky


@dataclass(frozen=True)
class Pick:
    """A layer of the wrong build, whose tactic no right build has there."""

    layer: Layer
    instead: tuple[str, ...]  # The tactics that right builds have.


@dataclass(frozen=True, eq=False)
class Builds:
    trial: Trial  # Built from the bad cache, and so wrong every time.
    observed: Observation
    good_cache: str
    suspects: tuple[Pick, ...]  # Those that most wrong builds share come first.
    right: int  # How many fresh builds were.
    rate: Rate | None  # None if only the user's own cache makes it wrong.
    users_cache: bool


def with_cache(trial: Trial, cache: str) -> Trial:
    """The reference knows no tactics, so it is asked nothing anew. Layers get our nodes' names."""
    experiment = trial.experiment
    form = Form.FAITHFUL if experiment.form is Form.FILE else experiment.form
    config = experiment.config.but(timing_cache=cache)
    experiment = replace(experiment, config=config, keeps_cache=True, form=form)
    return Trial(trial.context, experiment, trial.spans, Repeats(), trial.expected)


def is_right(observed: Observation) -> bool:
    return not observed.outcome.failed and all(
        found.right for found in observed.comparisons.values()
    )


def rebuilds_wanted(trial: Trial, observed: Observation) -> int:
    """A wrong model may owe that to timing. A piece that is the whole fault tells it cheaply."""
    if (asked := trial.context.options.rebuilds) is not None:
        return asked
    if trial.engine.repeatable_builds or not observed.symptom:
        return 0
    copy = trial.but(form=Form.COPY)
    piece = explaining_piece(copy, observed.symptom)
    if piece and (cut := copy.cut(piece.nodes)) and (alone := cut.observe()).symptom:
        fresh = (cut.attempt(build_repeat=number + 1) for number in range(REBUILDS_OF_A_CUT))
        if all(cut.judge(each).match(alone.symptom) is Match.SAME for each in fresh):
            return 0
    return REBUILDS_OF_A_MODEL


def compare_builds(trial: Trial, observed: Observation, rate: Rate) -> Builds | None:
    """`rate` counted the first build and the fresh ones after it, which the oracle remembers."""
    fresh = [trial.judge(trial.attempt(build_repeat=number)) for number in range(1, rate.trials)]
    right = [each.outcome for each in fresh if is_right(each) and each.outcome.timing_cache]
    if not right or _number_format_explains(trial, observed):
        return None
    trial.listener.step("compare builds")
    wrong = [each for each in fresh if each.symptom]
    users = trial.experiment.config.timing_cache
    if users or not wrong:  # Only a fresh build tells its cache unasked.
        first = trial.judge(trial.attempt(keeps_cache=True))
        wrong = [first, *wrong] if first.symptom else wrong
        users = users if first.symptom else ""
    if not wrong:
        return None

    pinned, bad = with_cache(trial, wrong[0].outcome.timing_cache), wrong[0]
    again = pinned.observe()
    if again.match(bad.symptom) is not Match.SAME:
        return None
    if not is_right(with_cache(trial, right[0].timing_cache).observe()):
        return None
    suspects = _suspects([each.outcome for each in wrong], right, again.outcome.layers)
    if users:
        count, (low, high) = len(wrong) - 1, flaky.wilson_interval(len(wrong) - 1, len(fresh))
        rate = Rate("build", count, len(fresh), round(low, 4), round(high, 4))
    told = rate if rate.wrong else None
    return Builds(pinned, again, right[0].timing_cache, suspects, len(right), told, bool(users))


def fails_by_cache(trial: Trial, observed: Observation) -> Builds | None:
    """Compares builds with and without the user's timing cache, if with it the engine fails."""
    users, status = trial.experiment.config.timing_cache, observed.outcome.status
    if not users or status in (Status.PARSE_ERROR, Status.OUT_OF_MEMORY, Status.HARNESS_ERROR):
        return None
    trial.listener.step("compare builds")
    fresh = trial.judge(trial.attempt(build_repeat=1))
    if not is_right(fresh) or not (good := fresh.outcome.timing_cache):
        return None
    pinned = with_cache(trial, users)
    again = pinned.observe()
    if again.outcome.status is not status or not is_right(with_cache(trial, good).observe()):
        return None
    suspects = _suspects([observed.outcome], [fresh.outcome], again.outcome.layers)
    return Builds(pinned, again, good, suspects, 1, None, users_cache=True)


def _suspects(
    wrong: Sequence[Outcome], right: Sequence[Outcome], renamed: Sequence[Layer]
) -> tuple[Pick, ...]:
    """`renamed` is the first wrong engine again, under our names for nodes that had none."""
    layers = wrong[0].layers
    alike = [layer.tactic for layer in layers] == [layer.tactic for layer in renamed]
    cleared = set().union(*(picks_of(outcome.layers) for outcome in right))
    shared = [picks_of(outcome.layers) for outcome in wrong]
    found = []
    for layer, ours in zip(layers, renamed if alike else layers, strict=True):
        if layer.tactic and pick_of(layer) not in cleared:
            others = (o.tactic for each in right for o in counterparts(layer, each.layers))
            pick = Pick(ours, tuple(dict.fromkeys(filter(None, others))))
            found.append((sum(pick_of(layer) in picks for picks in shared), pick))
    return tuple(pick for _, pick in sorted(found, key=lambda pair: -pair[0]))


def _number_format_explains(trial: Trial, observed: Observation) -> bool:
    """Timing also picks a layer's precision. A tactic that overflows as FP16 must is no bad one."""
    if not trial.expected.low_precision:
        return False
    narrow = trial.judge(Outcome(Status.RAN, trial.expected.in_own_types(frozenset())))
    # An engine that also accumulates in 16 bits overflows in more elements than the reference.
    return Match.SAME in narrow.each(observed.symptom).values() or any(
        narrow.comparisons[name].state is wrong.comparison.state is State.NON_FINITE
        for name, wrong in observed.symptom.wrong.items()
        if name in narrow.comparisons
    )
