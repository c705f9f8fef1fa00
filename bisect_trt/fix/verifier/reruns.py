"""Runs a draft as often as it takes to show that a fault which comes and goes is gone."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from bisect_trt.core.experiment import Experiment, Oracle, Outcome, Status
from bisect_trt.core.findings import Finding
from bisect_trt.diagnose.reproduce.whole_model import shapes_of
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.numerics.compare import Comparison
from bisect_trt.session.start import Session
from bisect_trt.thresholds import PATIENCE_WITH_A_RACE, PATIENCE_WITH_NO_RACE
from bisect_trt.trial import Repeats, Trial, flaky


class Reruns:
    """Knows how seldom the original's faults showed, and on which inputs two runs have differed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._repeats = Repeats()
        self.raced: set[Input] = set()

    @property
    def expects_a_race(self) -> bool:
        return self._repeats.runs_differ

    def expect(self, findings: Sequence[Finding]) -> None:
        """A fault that came and went has to stay away for as long as it takes to be sure."""
        for finding in findings:
            self._repeats = self._repeats.after(finding.rate)
            if finding.kind == "nondeterministic" and finding.rate is None:  # No run was right.
                self._repeats = dataclasses.replace(self._repeats, runs_differ=True)

    def saw_runs_differ(self, each: Input) -> None:
        self.raced.add(each)
        self._repeats = dataclasses.replace(self._repeats, runs_differ=True)

    def distinct_outcomes(
        self, oracle: Oracle, trial: Trial, experiment: Experiment, likeliest: Input
    ) -> Iterator[Outcome]:
        """The first run, and each later one that differs. `likeliest` failed most recently."""
        first = oracle(experiment)
        yield first
        if first.status is not Status.RAN:
            return
        runs = max(self._repeats.runs, flaky.runs_to_agree(trial, first))
        seconds = self._patience(trial, likeliest) * trial.engine.repeat_seconds
        if not seconds and self._repeats == Repeats() and _only_values_differ(trial, likeliest):
            return  # As in `run`, a CPU engine that is steady on one input is so on its likes.
        bursts = Repeats(runs).bursts(seconds)
        if self.expects_a_race and trial is likeliest.trial and trial.engine.gpu:
            bursts.append({**bursts[-1], "shares_gpu": True})
        for build, burst in itertools.product(range(self._repeats.builds), bursts):
            again = oracle(dataclasses.replace(experiment, build_repeat=build, **burst))
            yield from (r for r in again.results if r.failed or not flaky.same_outcome(first, r))

    def _patience(self, trial: Trial, likeliest: Input) -> float:
        """A race hangs on the shapes. Those that it was not seen at run as long as in `run`."""
        if not self.expects_a_race:
            return PATIENCE_WITH_NO_RACE
        raced = {each.trial for each in (likeliest, *self.raced)}
        if trial in raced:
            return PATIENCE_WITH_A_RACE
        shapes = [shapes_of(each.experiment.feeds) for each in raced]
        return PATIENCE_WITH_NO_RACE if shapes_of(trial.experiment.feeds) in shapes else 1.0

    def differences(self, trial: Trial, first: Outcome, other: Outcome) -> dict[str, Comparison]:
        """Two runs can differ by more than rounding, and each still lie inside the envelope."""
        needs_same_bits = self.expects_a_race and self._repeats.builds == 1
        engine = self._session.engines.engine.info
        if other.failed or not (needs_same_bits or engine.repeatable_builds):
            return {}
        outputs = {name: first.tensors[name] for name in trial.outputs if name in first.tensors}
        found = flaky.differences(trial, outputs, other.tensors)
        if needs_same_bits and not _adds_in_any_order(trial.graph):
            return found  # A remedy may have made the race smaller, and not cured it.
        return {name: apart for name, apart in found.items() if apart.wrong}


def _only_values_differ(trial: Trial, other: Input) -> bool:
    ours, theirs = (shapes_of(each.experiment.feeds) for each in (trial, other.trial))
    return trial is not other.trial and ours == theirs


def _adds_in_any_order(graph: Graph) -> bool:
    """A GPU adds up scattered updates as they come, so such a model's last bits always vary."""
    scatters = (node for node in all_nodes(graph.nodes) if node.op_type.startswith("Scatter"))
    return any(each.s in (b"add", b"mul") for node in scatters for each in node.attribute)
