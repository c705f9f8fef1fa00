"""Collects what a diagnosis has established, so that findings can be taken at any moment."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bisect_trt.core.experiment import Experiment, Outcome
from bisect_trt.core.findings import BuildRecord, Cost, Finding, Findings
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.explain.describe import measurements, not_right
from bisect_trt.diagnose.explain.finding import finding_of
from bisect_trt.diagnose.fault import Fault, ShapeDependence
from bisect_trt.diagnose.verdict import UNDECIDED, decide, objection
from bisect_trt.engines.budget import Budget
from bisect_trt.errors import first_line
from bisect_trt.numerics.compare import Comparison

_LISTED_SUSPECTS = 2000


class Record:
    """The checks, faults, warnings and builds of one run, and the only maker of its findings.

    A record with a `parent` is for a diagnosis of something else, and shows its progress there.
    """

    def __init__(
        self,
        budget: Budget,
        on_change: Callable[[Record], None] = lambda record: None,
        on_progress: Callable[[str, int, int | None], None] = lambda step, builds, suspects: None,
        parent: Record | None = None,
    ) -> None:
        self.budget = budget
        self._on_change, self._on_progress, self._parent = on_change, on_progress, parent
        self._kept: dict[object, tuple[Fault, Finding]] = {}
        self._last_build_undescribed = False
        self._step = "load"
        self._shapes: ShapeDependence | None = None
        self._suspects: Sequence[str] | None = None
        self._findings = UNDECIDED
        self._results: list[CheckResult] = []
        self._adopted_a_failure = False
        self._under_way = 0
        self._interrupted = False  # After the verdict was complete.

    @property
    def faults(self) -> list[Fault]:
        """In dependency order."""
        return sorted((f for f, _ in self._kept.values()), key=lambda f: min(f.nodes, default=-1))

    @property
    def objection(self) -> CheckResult | None:
        """The result that stands most in the way of `agree`."""
        return objection(self._results)

    def finding(self, fault: Fault) -> Finding:
        return self._kept[fault.identity][1]

    def findings(self) -> Findings:
        spent, seconds = self.budget, round(self.budget.seconds, 2)
        found = (*self._findings.findings, *map(self.finding, self.faults))
        failed = {name for f in found if f.kind != "caller" for name in f.affected_outputs}
        facts = dataclasses.replace(
            self._findings,
            findings=found,
            outputs=not_right(self._findings.outputs, failed),
            suspects=tuple((self._suspects or ())[:_LISTED_SUSPECTS]),
            unlisted_suspects=max(len(self._suspects or ()) - _LISTED_SUSPECTS, 0),
            cost=Cost(spent.builds, seconds, spent.runs, spent.recalled, spent.unused_builds),
        )
        failures = [f for f in self.faults if f.gives_no_values and not f.uncovered_by]
        decided = decide(
            facts,
            self._results,
            ended=not self._under_way,
            gave_no_values=self._adopted_a_failure or bool(failures),
            shapes=self._shapes,
        )
        return dataclasses.replace(decided, complete=decided.complete and not self._interrupted)

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """Until this ends, checks are still to come, and those that passed make no verdict."""
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1

    def checked(self, result: CheckResult) -> None:
        self._results.append(result)
        if result.cost is not None:
            self.set(quantisation=result.cost)
        if result.conversion is not None:
            self.set(conversion=result.conversion)
        for caution in result.cautions:
            self.warn(caution)
        if result.fault is not None:
            self.keep(result.fault)

    def keep(self, fault: Fault) -> None:
        """Records a fault, in place of any earlier copy of it."""
        self._kept[fault.identity], self._suspects = (fault, finding_of(fault)), None
        if fault.withdrawn:
            del self._kept[fault.identity]
        self._on_change(self)

    def adopt(self, saved: Findings) -> None:
        """Takes the findings of an earlier run, in place of a diagnosis."""
        kept = "findings outputs covers covered checks actual quantisation engine_layers".split()
        self.set(**{name: getattr(saved, name) for name in (*kept, "conversion")})
        self._adopted_a_failure = saved.verdict == "fails"
        self._interrupted = not saved.complete

    def step(self, name: str) -> None:
        self._step = name
        if self._parent is not None:
            self._parent.step(name)
        self.suspects(self._suspects)
        self._on_change(self)

    def suspects(self, names: Sequence[str] | None) -> None:
        self._suspects = names
        self._on_progress(self._step, self.budget.builds, None if names is None else len(names))

    def built(self, experiment: Experiment, outcome: Outcome, seconds: float) -> None:
        sizes, status = (len(experiment.nodes), len(experiment.outputs)), outcome.status.value
        said = ""
        if outcome.failed:
            said = f"{status}: {first_line(outcome.message, 200)}"
        elif experiment.parse_only:
            said = "it parses"
        build = BuildRecord(self._step, *sizes, status, round(seconds, 2), said)
        self._last_build_undescribed = not said
        self.set(experiments=(*self._findings.experiments, build))
        self.step(self._step)

    def saw(self, text: str) -> None:
        """Tells what the latest build showed, if nothing has yet."""
        if self._parent is not None:
            self._parent.saw(text)
        if self._last_build_undescribed and text:
            *earlier, latest = self._findings.experiments
            self.set(experiments=(*earlier, dataclasses.replace(latest, showed=text)))
        self._last_build_undescribed = False

    def compared(self, outputs: Mapping[str, Comparison]) -> None:
        self.set(outputs=measurements(outputs))

    def depends_on(self, shapes: ShapeDependence | None) -> None:
        """Worth telling even if the run ends before any node is named."""
        self._shapes = shapes

    def set(self, **fields: Any) -> None:
        self._findings = dataclasses.replace(self._findings, **fields)

    def warn(self, text: str) -> None:
        self.set(warnings=tuple(dict.fromkeys((*self._findings.warnings, text))))

    def withdraw_cautions(self) -> None:
        gone = {caution for result in self._results for caution in result.cautions}
        self.set(warnings=tuple(each for each in self._findings.warnings if each not in gone))

    def note(self, text: str) -> None:
        self.set(notes=tuple(dict.fromkeys((*self._findings.notes, text))))

    def cut_short(self, reason: str, next_step: str = "") -> None:
        """A limit or an error ended the work. What had been established still stands."""
        if self._findings.fix and self.findings().verdict == "agree":
            self.warn(f"{reason} {next_step}".strip())
            self._interrupted = True
        else:
            self.checked(CheckResult("not done", None, reason, next_step, cut_short=True))
