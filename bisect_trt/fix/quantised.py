"""Gets a quantised model's accuracy back, and holds the engine to the float model.

The reference proposes each model. It is then diagnosed and repaired like any other, since the
engine may have faults of its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from bisect_trt.core.experiment import Status
from bisect_trt.core.findings import Attempt, Fix, Recovery
from bisect_trt.diagnose import diagnose
from bisect_trt.diagnose.classify.quantisation import engine_outputs
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.remedy import short_listing
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.timing import latency_as_it_is, latency_in_float
from bisect_trt.fix.verifier.grade import GradedDraft
from bisect_trt.graph.index import Graph
from bisect_trt.quantisation.blame import measurements
from bisect_trt.quantisation.loss import Loss
from bisect_trt.quantisation.repair import recounted, recovery_of, repairs
from bisect_trt.quantisation.study import Study
from bisect_trt.quantisation.symmetric import asymmetric, made_symmetric
from bisect_trt.report.text import counted, number, size_of
from bisect_trt.session.accuracy import study_of
from bisect_trt.session.start import Session
from bisect_trt.thresholds import FEW_HELD_OUT

GIVE_A_LIMIT = "If quantisation costs too much, add --float-model FILE and --max-error X."


@dataclass(frozen=True, eq=False)
class Recovered:
    """A model that meets the limit, and the draft of it that the engine gets right."""

    recovery: Recovery
    solver: Solver
    result: GradedDraft
    loss: Loss  # Against float: the engine's, or with no GPU the reference's.


def is_needed(problem: Problem, session: Session, record: Record) -> bool:
    asked, cost = problem.accuracy, record.findings().quantisation
    if asked is None or not (asked.limit or asked.simulated):
        return False
    if not asked.limit:
        raise InconclusiveError(
            "No fix for a calibration cache can be judged without a limit.", "Add --max-error."
        )
    if cost is None or not cost.acceptable or asked.simulated:
        return True
    if _refuses_zero_points(study_of(problem, session), record):
        return True  # An equivalent model could only do those layers in floats.
    own_fault = bool(record.findings().findings)  # Its error goes with an equivalent model.
    return cost.limit is not None and (cost.total_error or 0) > cost.limit and not own_fault


def already_met(record: Record) -> Fix | None:
    """The engine was seen to be within the limit, and no fault of its own was found."""
    found = record.findings()
    cost = found.quantisation
    if found.findings or not cost or cost.limit is None or cost.total_error is None:
        return None
    met = f"The engine is within your limit, at {number(cost.total_error)}. Nothing was written."
    return Fix("not needed", met)


class Recoverer:
    """Tries ever more cautious plans, until the engine too is within the limit."""

    def __init__(self, model: WholeModel, session: Session, record: Record) -> None:
        self.attempts: list[Attempt] = []
        self._model, self._session, self._record = model, session, record
        self._study: Study = study_of(model.problem, session)
        self._stuck = False

    def search(self) -> Recovered | None:
        self._record.step("choose scales")
        study, moved = self._study, []
        if _refuses_zero_points(study, self._record):
            study, moved = made_symmetric(study), [q.name for q in asymmetric(study)]
        for repair in repairs(study):
            recovery = dataclasses.replace(recovery_of(study, repair), symmetric=tuple(moved))
            tried = (
                f"{recovery.quantisers_left} of {counted(recovery.quantisers, 'quantiser')} left"
            )
            graph = Graph(study.variants.to_deploy(repair.plan), study.variants.folder)
            solver = self._solver(graph)
            if (result := solver.solve()) is None:
                self.attempts.append(Attempt(tried, _why_not(solver)))
                self.attempts += solver.search.attempts
                self._stuck = True
                return None  # Other scales would meet the same fault.
            loss = repair.loss
            if result.grade.status is Status.RAN:
                loss = study.beside_float(solver.verifier.outputs(result.draft))
            if study.limit.allows(loss):
                self.attempts += [a for a in solver.search.attempts if a.remedy]
                if result.draft.plan:
                    recovery = recounted(recovery, graph, result.draft.problem.graph)
                return Recovered(recovery, solver, result, loss)
            said = f"on the engine, the error is {number(loss.error)}"
            if loss.rejected:
                said += ", and your judge refuses"
            self.attempts.append(Attempt(tried, said))
            self._record.step("choose scales")
        return None

    def failure(self) -> Fix:
        if self._stuck:
            summary = "A model meets your limit on the reference, but the engine has a fault in it"
            step = "Try another version with --python, or report it: `run --bundle DIR`."
        else:
            summary = "No choice of scales and float layers meets your limit"
            step = "Check that --float-model is the file that was quantised, or loosen the limit."
        return Fix(
            "not fixed", f"{summary}, so none was written.", step, attempts=(*self.attempts,)
        )

    def described(self, fix: Fix, found: Recovered) -> Fix:
        """Completes what is said of the draft, whose errors are those against the Q/DQ model."""
        study, recovery = self._study, found.recovery
        asked, ran = self._model.problem.accuracy, found.result.grade.status is Status.RAN
        assert asked is not None
        has_run = ran and not asked.simulated and self._record.findings().outputs
        before = engine_outputs(self._model) if has_run else {}
        loss = study.beside_float(before) if before else study.loss({}, study.everything)
        met = f"within your limit, at {size_of(found.loss.error)} from {_against(study)}"
        if ran:
            fix = dataclasses.replace(fix, summary=f"On the engine, the changed model is {met}.")
        else:
            unrun = (
                "was written, but never run" if fix.path else "cannot be run, so none was written"
            )
            said = f"A changed model builds, and on the reference is {met}. It {unrun}"
            fix = dataclasses.replace(fix, summary=f"{said}: {self._session.engine.cannot_run}.")
        if fix.path and ran:
            own = latency_as_it_is(self._model, self._session) if before else None
            fix = dataclasses.replace(fix, latency_before=own, latency_float32=self._in_float())
        steps = [fix.next_step]
        if asked.simulated:
            steps.append("It holds its own scales, so leave out --calib.")
        if recovery.held_out < FEW_HELD_OUT:
            few = f"only {recovery.held_out}" if recovery.held_out else "no"
            samples = "samples" if recovery.held_out > 1 else "sample"
            steps.append(
                f"With {few} {samples} held out, it is not shown to "
                f"hold on other data: give at least {2 * FEW_HELD_OUT} samples in all."
            )
        return dataclasses.replace(
            fix,
            next_step=" ".join(filter(None, steps)),
            changes=(*self._changes(recovery), *fix.changes),
            before=measurements(loss, study.limit),
            after=measurements(found.loss, study.limit),
            attempts=tuple(self.attempts),
            older_flags=(),
            converted_to="",  # Its errors are those of quantisation, against the float model.
            recovery=recovery,
        )

    def _solver(self, graph: Graph) -> Solver:
        problem = dataclasses.replace(
            self._model.problem,
            graph=graph,
            samples=[dataclasses.replace(s, expected={}) for s in self._model.problem.samples],
            good=None,
            engine_file="",
            judge=None if self._study.limit.judge else self._model.problem.judge,
            accuracy=None,
            held_to_float=True,
        )
        own_record = Record(self._record.budget, parent=self._record)
        model = diagnose(problem, self._session.context(graph, own_record), own_record)
        self._session.engines.budget.check_time()
        return Solver(model, self._session, own_record)

    def _changes(self, recovery: Recovery) -> Iterator[str]:
        asked = self._model.problem.accuracy
        if asked and asked.simulated:
            yield "place Q/DQ pairs with the cache's scales"
        if recovery.symmetric:
            yield f"make {short_listing(recovery.symmetric)} symmetric INT8"
        if recovery.rescaled:
            yield f"give {short_listing(recovery.rescaled)} a scale that fits the samples"
        if recovery.per_channel:
            yield f"give {short_listing(recovery.per_channel)} a scale for each channel"
        if recovery.removed:
            yield f"remove {short_listing(recovery.removed)}"
        if recovery.float_layers:
            yield f"run {short_listing(recovery.float_layers)} in float"

    def _in_float(self) -> float | None:
        if (original := self._study.original) is None:
            return None
        return latency_in_float(original, self._model.problem, self._session, self._record)


def _refuses_zero_points(study: Study, record: Record) -> bool:
    refused = (f for f in record.findings().findings if f.cause == "parse error")
    return bool({n.name for f in refused for n in f.nodes} & {q.name for q in asymmetric(study)})


def _against(study: Study) -> str:
    return "the float model" if study.original else "float activations"


def _why_not(solver: Solver) -> str:
    summaries = (finding.summary.rstrip(".") for finding in solver.findings)
    return next(summaries, solver.original.grade.objection or "the engine fails")
