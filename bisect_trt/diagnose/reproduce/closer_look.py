"""When no output is wrong: how small a fault they rule out, and what the stretches show."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from bisect_trt import thresholds
from bisect_trt.core.experiment import Form
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.locate.stretches import Stretches, check_stretches, stretch_ends
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.rounding import is_float, largest_finite
from bisect_trt.trial import Observation, Trial
from bisect_trt.trial.expected import Strict

_MOST_REPLAYED = 8
# If the marks break the build, every second one is tried, and then every fourth, from each start.
_THINNINGS = ((2, 0), (2, 1), (4, 0), (4, 1), (4, 2), (4, 3))
_OUT_OF_RANGE = Comparison(State.UNJUDGED, reason="it is beyond the range of its type")
_BY_MARKS = Comparison(State.UNJUDGED, reason="a mark makes it wrong")


@dataclass(frozen=True, eq=False)
class CloserLook:
    """What the stretches show of one sample."""

    run: ModelRun
    stretches: Stretches | None
    by_rounding: bool = False  # The rounded reference misses the user's criterion too.

    @property
    def wrong_ends(self) -> list[str]:
        """The last tensor of each stretch that is wrong, the most wrong first."""
        return self.stretches.wrong if self.stretches else []

    @functools.cached_property
    def better_when_marked(self) -> list[str]:
        """Outputs that marks bring closer: the only sign of a faint fault in a fusion they undo."""
        if not (self.stretches and self.stretches.ends):
            return []
        expected, marked = self.stretches.trial.expected, self.stretches.outcome.tensors
        found, factor, better = self.run.observation.comparisons, thresholds.TELLING_FACTOR, []
        far = [name for name in found if found[name].error > factor * found[name].noise]
        for name, right in expected.values(far).items():
            if is_float(right.dtype):
                own = expected.in_order({name: marked[name]})[name]
                if found[name].error > factor * expected.between(name, right, own).error:
                    better.append(name)
        return better

    def suspect(self) -> tuple[Trial, Observation] | None:
        """The trial with its outputs held strictly, if there is cause and that shows a symptom."""
        run, judge = self.run, self.run.model.problem.judge
        missed = run.criterion is Criterion.MISSED and not self.by_rounding
        faulty = bool(self.wrong_ends)
        if not (faulty or missed or self.better_when_marked):
            return None
        strict = Strict(run.trial.outputs, judge if missed and faulty else None)
        trial = run.trial.but(form=Form.COPY).held_to(strict)
        observation = trial.judge(run.observation.outcome)
        return (trial, observation) if observation.symptom else None


def reach_of_outputs(run: ModelRun) -> float:
    """How large a relative error in one node would have to be for the outputs to show it."""
    trial, found = run.trial, run.observation.comparisons
    inner = thresholds.ENVELOPE_FACTOR * trial.expected.summed_rounding
    reaches = [inner]
    for name, right in trial.expected.values(found).items():
        if is_float(right.dtype):
            reaches.append(found[name].reach * 2 ** trial.expected.offset_bits(name, right))
        elif inner:
            reaches.append(found[name].reach)
    return max(reaches)


def look_closer(run: ModelRun) -> CloserLook:
    run.trial.listener.step("stretches")
    stretches = _in_users_build(run)
    if stretches and stretches.ends:
        run.trial.listener.saw(notes.stretches_seen(stretches.ends))
    return CloserLook(run, stretches)


def _in_users_build(run: ModelRun) -> Stretches | None:
    """A mark can make a stretch wrong. Then the model is checked once more, without its marks."""
    trial = run.trial
    first = _marked(run, set())
    if not first or not (ours := _not_in_users_build(run.observation, first)):
        return first
    trial.listener.saw(notes.stretches_seen(first.ends))
    trial.listener.note(notes.made_by_marks(ours))
    avoid = {name for end in ours for name in (end, *trial.graph.read_by(first.nodes(end)))}
    again = _marked(run, avoid)
    stretches = again if again and again.ends else first
    unjudged = dict.fromkeys(_not_in_users_build(run.observation, stretches), _BY_MARKS)
    excused = frozenset(trial.graph.producer[end] for end in ours)
    return replace(stretches, ends={**stretches.ends, **unjudged}, excused=excused)


def _marked(run: ModelRun, avoid: set[str]) -> Stretches | None:
    """Checks the stretches. If their marks break the build, it tries fewer and longer ones."""
    trial, outputs = run.trial, run.observation.tensors.values()
    # A label can be the same in every run, though what it is made from is not.
    again = not run.runs_alike or not all(is_float(value.dtype) for value in outputs)
    stretches = check_stretches(trial, trial.outputs, avoid, again=again)
    if stretches is None:
        return None
    marks = stretch_ends(trial, trial.outputs, avoid) if stretches.outcome.failed else []
    for step, start in _THINNINGS:
        if not stretches.outcome.failed:
            break
        left_out = avoid | set(marks).difference(marks[start::step])
        stretches = check_stretches(trial, trial.outputs, left_out, again=again) or stretches
    harmless = dict.fromkeys(_harmless_overflows(stretches), _OUT_OF_RANGE)
    return replace(stretches, ends={**stretches.ends, **harmless})


def _harmless_overflows(stretches: Stretches) -> Iterator[str]:
    """Ends, such as masks, that no engine could hold in their type, and that spoil no output."""
    if not (stretches.wrong and stretches.expected and stretches.expected.low_precision):
        return
    for end in stretches.wrong:
        dtype = stretches.expected.formats.get(stretches.trial.graph.producer[end])
        is_large = dtype is not None and stretches.expected.peak(end) > largest_finite(dtype)
        if not is_large and stretches.ends[end].state is not State.NON_FINITE:
            continue
        held = stretches.expected.in_own_types(frozenset())
        own, noise = stretches.outcome.tensors[end], stretches.ends[end].noise
        if end in held and stretches.expected.between(end, held[end], own, noise).right:
            if all(found.right for found in stretches.replay(end).comparisons.values()):
                yield end


def _not_in_users_build(plain: Observation, stretches: Stretches) -> list[str]:
    """The wrong stretches that would put an output far further off than it is."""
    for own in plain.comparisons.values():
        if own.reach < math.inf and own.error > thresholds.ENVELOPE_FACTOR * own.noise:
            return []  # Only ties excuse it, and how far they move an output is down to chance.

    def too_far(name: str, found: Comparison) -> bool:
        if (own := plain.comparisons.get(name)) is None:
            return False  # An output that a remedy added.
        clear = found.wrong and not found.local and found.excess >= thresholds.CLEAR_EXCESS
        return clear and own.right and found.error > thresholds.TELLING_FACTOR * own.error

    return [
        end
        for end in stretches.wrong[:_MOST_REPLAYED]
        if any(too_far(*pair) for pair in stretches.replay(end).comparisons.items())
    ]
