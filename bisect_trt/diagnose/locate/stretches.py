"""Finds a fault that the rounding of all the other nodes hides.

A stretch is a short run of nodes that ends where an engine seldom fuses.

One build marks the ends of the stretches, and the reference computes each stretch from the engine's
own values at its start. None inherits any rounding, and no tie above it excuses anything.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bisect_trt.core.experiment import Experiment, Form, Outcome, Status
from bisect_trt.diagnose.locate.handovers import drowned, handovers, that_fit
from bisect_trt.numerics.compare import Comparison
from bisect_trt.numerics.rounding import is_float
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.thresholds import FAINT_EXCESS, STRETCH_BYTES
from bisect_trt.trial import Observation, Trial, flaky
from bisect_trt.trial.expected import Expected

# Below this, part of a tensor is subnormal in FP16. In a drowned term that loses nothing of use.
_LEAST_IN_FP16 = 4e-3


@dataclass(frozen=True, eq=False)
class Stretches:
    """How each stretch of a trial compares, by the tensor that it ends in."""

    trial: Trial
    outcome: Outcome  # Of the marked build.
    ends: Mapping[str, Comparison]  # Empty if that build gave no values.
    expected: Expected | None = None  # On the engine's own values at the start of each.
    excused: frozenset[int] = frozenset()  # Nodes that are wrong only because they are marked.

    @property
    def wrong(self) -> list[str]:
        """The most wrong first."""
        wrong = (name for name, found in self.ends.items() if found.wrong)
        return sorted(wrong, key=lambda name: -self.ends[name].excess)

    @property
    def right(self) -> bool:
        return bool(self.ends) and all(found.right for found in self.ends.values())

    def nodes(self, end: str) -> frozenset[int]:
        return stretch_nodes(self.trial, self.ends, end)

    def replay(self, end: str) -> Observation:
        """What the reference makes of this stretch's error, less any that it inherits."""
        own, right = self.outcome.tensors[end], self.trial.expected.values([end]).get(end)
        local = self.expected.values([end]).get(end) if self.expected else None
        if right is not None and local is not None and is_float(right.dtype):
            if right.shape == local.shape == own.shape:
                with np.errstate(all="ignore"):
                    own = np.where(own == local, right, right + (own.astype(right.dtype) - local))
        return self.trial.replay({end: own})


@dataclass(frozen=True)
class Growth:
    """Where the error against the reference grows most, when every stretch is right."""

    end: str
    before: float  # The largest error among what that stretch reads.
    there: Comparison
    stretches: int  # How many were checked.


def growth_of(stretches: Stretches) -> Growth:
    trial, graph, own = stretches.trial, stretches.trial.graph, stretches.outcome.tensors
    right = trial.expected.values(stretches.ends)
    errors = {name: trial.expected.between(name, value, own[name]) for name, value in right.items()}
    sizes = {name: min(found.error, 1.0) for name, found in errors.items()}

    def before(end: str) -> float:
        read = graph.read_by(stretches.nodes(end))
        return max((sizes.get(name, 0.0) for name in read), default=0.0)

    end = max(sizes, key=lambda name: sizes[name] - before(name))
    return Growth(end, before(end), errors[end], len(stretches.ends))


def is_faint(symptom: Symptom) -> bool:
    """Whether every wrong output is only a little past its threshold."""
    return all(wrong.comparison.excess < FAINT_EXCESS for wrong in symptom.wrong.values())


def likely_stretches(trial: Trial) -> Experiment | None:
    """The marked build, if all marks fit. Their sizes are not known yet."""
    marks = _handovers(trial, trial.outputs)
    fit = 0 < len(marks) <= trial.context.options.max_marks
    return trial.asked(sorted(marks), form=Form.COPY) if fit else None


def check_stretches(
    trial: Trial, outputs: Collection[str], avoid: Collection[str] = (), *, again: bool = False
) -> Stretches | None:
    """None if the trial is one stretch. The tensors in `avoid` are not marked.

    `again` is for an engine whose runs differ: the one that strays most is checked too.
    """
    if not (marks := stretch_ends(trial, outputs, avoid)):
        return None
    trial.expected.must_mark(marks)
    trial.listener.saw("")
    outcome = trial.attempt(marks, form=Form.COPY)
    if outcome.status is not Status.RAN:
        return Stretches(trial, outcome, {})
    first = judge_stretches(trial, outcome)
    if first.wrong or not again:
        return first
    burst = {"runs": flaky.runs_to_agree(trial, outcome), "seconds": trial.engine.repeat_seconds}
    runs = trial.attempt(marks, form=Form.COPY, **burst).results
    others = [run for run in runs if not run.failed and not flaky.same_outcome(run, outcome)]
    judged = (judge_stretches(trial, run) for run in others[:-1][:1] + others[-1:])
    return next((each for each in judged if each.wrong), first)


def judge_stretches(trial: Trial, outcome: Outcome) -> Stretches:
    """Each of the outcome's tensors ends a stretch, which starts from its other tensors."""
    graph = trial.graph
    made = (name for name in outcome.tensors if graph.producer.get(name) in trial.nodes)
    own = {name: outcome.tensors[name] for name in sorted(made, key=graph.producer.__getitem__)}
    handed = {name: trial.as_fed(name, own[name]) for name in own if graph.consumers.get(name)}
    feeds = {**trial.experiment.feeds, **handed}
    experiment = replace(trial.experiment, outputs=tuple(own), feeds=feeds)
    expected = Expected(trial.context, experiment, handed_over=True)
    return Stretches(trial, outcome, expected.judge(own), expected)


def stretch_ends(trial: Trial, outputs: Collection[str], avoid: Collection[str] = ()) -> list[str]:
    """The tensors at which stretches end: as many as one build can mark."""
    chosen = dict.fromkeys(_small_terms_of_sums(trial, outputs), False) | _handovers(trial, outputs)
    order = sorted(chosen.keys() - avoid, key=lambda name: (trial.graph.producer[name], name))
    chosen = {name: chosen[name] for name in order}
    most = trial.context.options.max_marks
    return sorted(that_fit(chosen, trial.expected.facts, most, STRETCH_BYTES))


def can_hide_a_large_fault(trial: Trial) -> bool:
    """Whether a decision, or a sum with far larger terms, could keep it from the outputs."""
    decides = any(_handovers(trial, trial.outputs).values())
    return decides or bool(_small_terms_of_sums(trial, trial.outputs))


def stretch_nodes(trial: Trial, ends: Iterable[str], end: str) -> frozenset[int]:
    graph, stops = trial.graph, {*ends, *trial.given} - {end}
    return frozenset(graph.ancestors([end], stops, by_value=True) - graph.literals)


def _handovers(trial: Trial, outputs: Iterable[str]) -> dict[str, bool]:
    chosen = handovers(trial.graph, trial.graph.ancestors(outputs, trial.given, by_value=True))
    return {name: chosen[name] for name in chosen if name not in (*trial.outputs, *trial.given)}


def _small_terms_of_sums(trial: Trial, outputs: Iterable[str]) -> list[str]:
    nodes = trial.graph.ancestors(outputs, trial.given, by_value=True)
    facts, formats = trial.expected.facts, trial.expected.formats

    def underflows(name: str) -> bool:
        is_fp16 = formats.get(trial.graph.producer[name]) == np.dtype(np.float16)
        return is_fp16 and facts[name].typical < _LEAST_IN_FP16

    found = [name for name in drowned(trial.graph, nodes, facts) if not underflows(name)]
    return [name for name in found if name not in (*trial.outputs, *trial.given)]
