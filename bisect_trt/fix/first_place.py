"""Compares remedies on the cut of a fault's first place, where a build costs next to nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from bisect_trt.core.experiment import Form, Outcome, Status
from bisect_trt.core.findings import Finding
from bisect_trt.diagnose.locate.builds import is_right
from bisect_trt.diagnose.locate.hiding import hiding_marks
from bisect_trt.fix.draft import Drafter
from bisect_trt.fix.remedy import Plan, Remedy
from bisect_trt.session.start import Session
from bisect_trt.trial import Trial

# A cut runs for microseconds, so its timing is rough. Within these, the earlier remedy wins.
_NOTICEABLY, _SECONDS_OF_NOISE = 1.5, 5e-5


@dataclasses.dataclass(frozen=True, eq=False)
class FirstPlace:
    """A cut of the user's model that is wrong with the remedies in `plan`."""

    cut: Trial
    plan: Plan
    drafter: Drafter
    session: Session

    @classmethod
    def of(
        cls, finding: Finding, whole: Trial, plan: Plan, drafter: Drafter, session: Session
    ) -> FirstPlace | None:
        """None if no cut shows the fault in every run, or if it would be most of the model."""
        graph = whole.graph
        names = finding.places[0] if finding.places else [node.name for node in finding.nodes]
        if finding.kind not in ("operator", "fusion", "shape") or finding.rate:
            return None
        if not 0 < 2 * len(names) < len(graph.nodes) or not graph.index.keys() >= set(names):
            return None
        nodes = {graph.index[name] for name in names}
        cut = whole.but(form=Form.COPY).cut(nodes, whole.outputs, untied=graph.ends_in_pair(nodes))
        if cut is None:
            return None
        place = cls(cut, plan, drafter, session)
        outcome = place._outcome(plan)
        return place if outcome and cut.judge(outcome).symptom else None

    def hiders(self) -> list[str]:
        """The fewest marks that cure it. A barrier is likeliest to work at the same tensors."""
        return hiding_marks(
            self.cut, self.cut.nodes, lambda marks: is_right(self.cut.observe(marks))
        )

    def cures(self, remedies: Sequence[Remedy]) -> list[Remedy]:
        """The remedies that make the cut right, the fastest first.

        They come cheapest first. Only on a GPU can a lost fusion cost enough to change that order.
        """
        latencies: dict[Remedy, float] = {}
        for remedy in remedies:
            outcome = self._outcome((*self.plan, remedy), timed=bool(self.session.engine.gpu))
            if outcome and outcome.status is Status.RAN and is_right(self.cut.judge(outcome)):
                latencies[dataclasses.replace(remedy, grounds="cut")] = outcome.latency or 0.0
        good_enough = _NOTICEABLY * min(latencies.values(), default=0.0) + _SECONDS_OF_NOISE
        return sorted(latencies, key=lambda remedy: max(latencies[remedy], good_enough))

    def _outcome(self, plan: Plan, *, timed: bool = False) -> Outcome | None:
        """A remedy keeps the names of tensors, so the changed cut has the same ends."""
        if (problem := self.drafter.problem(plan)) is None:
            return None
        graph, cut = problem.graph, self.cut
        nodes = frozenset(graph.ancestors(cut.outputs, stop=cut.given))
        known = {*cut.given, *graph.initializers, *graph.written_by(nodes)}
        if not known.issuperset((*graph.read_by(nodes), *cut.outputs)):
            return None
        experiment = dataclasses.replace(
            cut.experiment, nodes=nodes, widened=problem.widened_nodes, timed=timed
        )
        weights = self.session.weight_file(graph, "converted.bin")
        return self.session.engines.oracle(graph, weights)(experiment)
