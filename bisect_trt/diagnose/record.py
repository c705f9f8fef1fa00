"""Collects what a diagnosis has established, so that findings can be taken at any moment."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.oracle import BuildEvent
from bisect_trt.errors import first_line
from bisect_trt.findings import BuildRecord, Cost, Finding, Findings, Verdict
from bisect_trt.numerics.compare import Comparison
from bisect_trt.numerics.symptom import WrongTensor
from bisect_trt.trial.trial import Observation, Trial

_LISTED_SUSPECTS = 2000


@dataclass(frozen=True)
class Progress:
    step: str
    builds: int
    suspects: int | None


@dataclass(frozen=True, eq=False)
class Fault:
    """A finding, with the experiments behind it."""

    finding: Finding
    trial: Trial
    cut: Trial | None = None
    nodes: frozenset[int] = frozenset()
    observation: Observation | None = None  # Of the whole trial.
    seen: Mapping[str, Comparison] = field(default_factory=dict)  # The tensors that were looked at.
    wrong: Mapping[str, WrongTensor] = field(default_factory=dict)  # What the cut gave.
    blamed: Mapping[str, np.ndarray] = field(default_factory=dict)  # What the proof replayed.


class Record:
    def __init__(self, budget: Budget) -> None:
        self.faults: list[Fault] = []
        self.on_progress: Callable[[Progress], None] = lambda progress: None
        self.on_change: Callable[[], None] = lambda: None
        self.model: WholeModel | None = (
            None  # The whole model's, with what the reference knows of it.
        )
        self._budget = budget
        self._parent: Record | None = None
        self._unexplained = False
        self._step = "load"
        self._shapes = ""
        self._suspects: Sequence[str] | None = None
        self._findings = Findings("inconclusive", summary="The run has not ended.", complete=False)

    def findings(self) -> Findings:
        budget = self._budget
        ordered = sorted(self.faults, key=lambda fault: min(fault.nodes, default=-1))
        return dataclasses.replace(
            self._findings,
            findings=(*self._findings.findings, *(fault.finding for fault in ordered)),
            suspects=tuple((self._suspects or ())[:_LISTED_SUSPECTS]),
            cost=Cost(
                budget.builds,
                round(budget.seconds, 2),
                budget.runs,
                budget.recalled,
                budget.unused_builds,
            ),
        )

    def aside(self) -> Record:
        """For a diagnosis of something else, which shows its progress but has its own record."""
        other = Record(self._budget)
        other._parent = self
        return other

    def adopt(self, saved: Findings) -> None:
        kept = ("verdict", "findings", "summary", "next_step", "complete", "outputs", "covers")
        self.set(**{name: getattr(saved, name) for name in kept})

    def step(self, name: str) -> None:
        self._step = name
        if self._parent is not None:
            self._parent.step(name)
        self._tell()
        self.on_change()

    def suspects(self, names: Sequence[str]) -> None:
        self._suspects = names
        self._tell()

    def built(self, event: BuildEvent) -> None:
        experiment = event.experiment
        sizes = len(experiment.nodes), len(experiment.outputs)
        status, seconds = event.outcome.status.value, round(event.seconds, 2)
        said = f"{status}: {first_line(event.outcome.message, 200)}" * event.outcome.failed
        said = said or "it parses" * experiment.parse_only
        record = BuildRecord(self._step, *sizes, status, seconds, said)
        self._unexplained = not said
        self.set(experiments=(*self._findings.experiments, record))
        self.step(self._step)

    def saw(self, text: str) -> None:
        """What the latest build showed. An empty text says that another experiment begins."""
        if self._parent is not None:
            self._parent.saw(text)
        if self._unexplained and text:
            *earlier, latest = self._findings.experiments
            self.set(experiments=(*earlier, dataclasses.replace(latest, showed=text)))
        self._unexplained = False

    def set(self, **fields: Any) -> None:
        self._findings = dataclasses.replace(self._findings, **fields)

    def warn(self, text: str) -> None:
        self.set(warnings=tuple(dict.fromkeys((*self._findings.warnings, text))))

    def note(self, text: str) -> None:
        self.set(notes=tuple(dict.fromkeys((*self._findings.notes, text))))

    def add(self, fault: Fault, verdict: Verdict) -> int:
        """Returns the case's number, by which it can be amended as more is learnt."""
        if not self.faults and not self._findings.findings:
            self.set(verdict=verdict, summary=fault.finding.summary)
        self.faults.append(fault)
        self._suspects = None
        self.on_change()
        return len(self.faults) - 1

    def amend(self, number: int, **fields: Any) -> None:
        fault = self.faults[number]
        finding = dataclasses.replace(fault.finding, **fields)
        self.faults[number] = dataclasses.replace(fault, finding=finding)

    def remember_shapes(self, summary: str) -> None:
        """Worth telling even if the run ends before any node is named."""
        self._shapes = summary

    def retract(self, number: int) -> None:
        del self.faults[number]

    def close(self, verdict: Verdict, summary: str, next_step: str = "") -> None:
        self.set(verdict=verdict, summary=summary, next_step=next_step, complete=True)

    def conclude(self) -> None:
        """Closes with the verdict that the cases give."""
        found = self.findings().findings
        summary = found[0].summary
        if len(found) > 1:
            proven = sum(finding.proven for finding in found)
            count = "all" if proven == len(found) else f"{proven} of them"
            summary = f"Found {len(found)} separate faults, {count} proven."
        self.close(self._findings.verdict, summary)

    def cut_short(self, reason: str, next_step: str = "") -> None:
        if self.faults or self._findings.findings:
            self.conclude()
            self.warn(f"{reason} There may be more to find. {next_step}".strip())
        elif self._findings.verdict == "agree" and self._findings.fix:
            self.warn(f"{reason} {next_step}".strip())
        else:
            wrong = [
                m.tensor for m in self._findings.outputs if m.state not in ("right", "unjudged")
            ]
            lead = f"The output {wrong[0]} is wrong, but no node is named. " if wrong else ""
            self.close("inconclusive", f"{lead}{reason} {self._shapes}".strip(), next_step)
        self.set(complete=False)

    def _tell(self) -> None:
        count = None if self._suspects is None else len(self._suspects)
        self.on_progress(Progress(self._step, self._budget.builds, count))
