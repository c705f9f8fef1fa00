"""When no output is wrong: how small a fault they rule out, and what the stretches show."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from bisect_trt import thresholds
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.locate.locator import leads_in_stretch
from bisect_trt.diagnose.locate.stretches import Stretches, check_stretches
from bisect_trt.diagnose.reduce.isolate import isolate
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.errors import InconclusiveError
from bisect_trt.experiment import Form
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.rounding import is_float
from bisect_trt.trial import Observation, Trial
from bisect_trt.trial.expected import Strict

_MOST_WARNINGS = 3
_MOST_REPLAYED = 8
_BY_MARKS = Comparison(State.UNJUDGED, reason="a mark makes it wrong")


@dataclass(frozen=True, eq=False)
class CloserLook:
    """What the stretches show of one sample."""

    seen: Reproduction
    stretches: Stretches | None
    by_rounding: bool = False  # The rounded reference misses the user's criterion too.

    @property
    def wrong_ends(self) -> list[str]:
        """Of the stretches that are wrong, the most wrong first."""
        return self.stretches.wrong if self.stretches else []

    def suspect(self) -> tuple[Trial, Observation] | None:
        """The trial with its outputs held strictly, if there is cause and that shows a symptom."""
        seen, judge = self.seen, self.seen.model.problem.judge
        missed = seen.acceptable is False and not self.by_rounding
        if not (faulty := bool(self.wrong_ends)) and not missed:
            return None
        strict = Strict(seen.trial.outputs, judge if missed and faulty else None)
        trial = seen.trial.but(form=Form.COPY).held_to(strict)
        observation = trial.judge(seen.observation.outcome)
        return (trial, observation) if observation.symptom else None


def reach_of_outputs(seen: Reproduction) -> float:
    """The error of one node from which they would be wrong. Its rounding is diluted as it is."""
    trial, found = seen.trial, seen.observation.comparisons
    inner = thresholds.ENVELOPE_FACTOR * trial.expected.summed_rounding
    exact = {name for name in found if not is_float(seen.observation.tensors[name].dtype)}
    reaches = (0.0 if name in exact and not inner else found[name].reach for name in found)
    return max(inner, *reaches, 0.0)


def look_closer(seen: Reproduction) -> CloserLook:
    trial, judge = seen.trial, seen.model.problem.judge
    trial.listener.step("stretches")
    try:
        stretches = _stretches(seen)
    except InconclusiveError as stop:  # The outputs have been compared, and that stands.
        trial.listener.warn(notes.stretches_unchecked(stop.problem))
        stretches = None
    if stretches and stretches.outcome.failed:
        trial.listener.warn(notes.stretches_unchecked(notes.marks_fail(stretches.outcome)))
    elif stretches:
        trial.listener.saw(notes.stretches_seen(stretches.ends))
    if judge is None or seen.acceptable:
        return CloserLook(seen, stretches)
    return CloserLook(seen, stretches, trial.expected.rounding_misses(judge))


def _stretches(seen: Reproduction) -> Stretches | None:
    """A mark can make a stretch wrong. Then the model is checked once more, without its marks."""
    trial = seen.trial
    first = check_stretches(trial, trial.outputs, again=not seen.runs_alike)
    if not first or not (ours := _not_in_users_build(seen.observation, first)):
        return first
    trial.listener.saw(notes.stretches_seen(first.ends))
    trial.listener.note(notes.made_by_marks(ours))
    avoid = {name for end in ours for name in (end, *trial.graph.read_by(first.nodes(end)))}
    again = check_stretches(trial, trial.outputs, avoid, not seen.runs_alike)
    stretches = again if again and again.ends else first
    unjudged = dict.fromkeys(_not_in_users_build(seen.observation, stretches), _BY_MARKS)
    excused = frozenset(trial.graph.producer[end] for end in ours)
    return replace(stretches, ends={**stretches.ends, **unjudged}, excused=excused)


def _not_in_users_build(plain: Observation, stretches: Stretches) -> list[str]:
    """The wrong stretches that would put an output far further off than it is."""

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


def tell_of(look: CloserLook) -> None:
    """What the stretches show, where it is no finding."""
    if not (stretches := look.stretches) or not stretches.ends:
        return
    trial, seen = stretches.trial.but(form=Form.COPY), look.seen.observation
    for end in stretches.wrong[:_MOST_WARNINGS]:
        nodes, found = stretches.nodes(end) - trial.graph.derived, stretches.ends[end]
        leads = leads_in_stretch(trial, stretches, end)
        try:
            cut = next(filter(None, (isolate(trial, lead, (), (), ()) for lead in leads)), None)
        except InconclusiveError:
            cut = None
        if cut:
            nodes, found = cut.part.nodes, cut.observation.comparisons[end := cut.target]
        trial.listener.warn(notes.wrong_stretch(trial.names(nodes), end, found, cut is not None))
    if rest := stretches.wrong[_MOST_WARNINGS:]:
        trial.listener.warn(notes.more_wrong_stretches(rest))
    if not stretches.right:
        return
    for name in _better_when_marked(seen, stretches):
        trial.listener.warn(notes.better_when_marked(name, seen.comparisons[name]))


def _better_when_marked(seen: Observation, stretches: Stretches) -> Iterator[str]:
    """A faint fault in a fusion that the marks undo shows in no stretch, but only in this way."""
    trial, factor = stretches.trial, thresholds.TELLING_FACTOR
    for name, right in trial.expected.values(seen.comparisons).items():
        plain = seen.comparisons[name]
        if is_float(right.dtype) and plain.error > factor * plain.noise:
            marked = trial.expected.between(name, right, stretches.outcome.tensors[name])
            yield from [name] * (plain.error > factor * marked.error)
