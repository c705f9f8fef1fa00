"""Holds a model in FP16 or BF16 to the user's limit: the reference proposes, the engine decides."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from bisect_trt.conversion.choice import Chooser
from bisect_trt.conversion.kept import Kept
from bisect_trt.conversion.study import share_shown
from bisect_trt.core.findings import Attempt, Conversion, Fix, finite_or_none
from bisect_trt.diagnose.classify.conversion import ConversionLoss, study_of
from bisect_trt.diagnose.explain import conversion as words
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.verifier.grade import GradedDraft
from bisect_trt.quantisation.held_out import Repair, cautious_plans
from bisect_trt.quantisation.loss import Limit, Loss
from bisect_trt.report.text import counted, number
from bisect_trt.thresholds import RUINOUS_ERROR


class LimitSearch:
    """Tries ever more cautious plans, until the draft too is within the limit."""

    def __init__(self, model: WholeModel, solver: Solver, record: Record) -> None:
        self.conversion: Conversion | None = None  # Of the draft that meets the limit.
        self._out_of_reach = False
        self._solver, self._record = solver, record
        earlier = (fault.study for fault in record.faults if isinstance(fault, ConversionLoss))
        self._study = next(earlier, None) or study_of(model)
        self._caution = 1.0  # Under one, once the engine has erred more than the simulation.

    def is_met_already(self) -> bool:
        """Saved findings may come from a run with another limit, or with none."""
        return self._study.limit.allows(self._loss_of(self._solver.original)[0])

    def solve(self) -> GradedDraft | None:
        study, solver = self._study, self._solver
        for repair in self._plans():
            solver.protection.for_limit = repair.plan
            if (result := solver.solve()) is None:
                return None  # Another plan would meet the same fault.
            loss, simulated = self._loss_of(result)
            if study.limit.allows(loss):
                self.conversion = self._described(repair, loss, simulated=simulated)
                return result
            tried = f"keep {counted(len(repair.plan.names), 'node')} in FP32"
            refused = (
                "your judge refuses it" if loss.rejected else f"the error is {number(loss.error)}"
            )
            solver.search.start_over(Attempt(tried, refused))
            self._caution = min(self._caution, share_shown(repair.loss, loss))
        self._out_of_reach = True
        return None

    def _plans(self) -> Iterator[Repair[Kept]]:
        """A GPU may do better than the simulation, so it gets the fastest safe model first."""
        study, trial = self._study, self._solver.verifier.inputs[0].trial
        safe = self._solver.protection.safe(study.graph)
        chooser = Chooser(study, safe, trial.expected.facts)

        def choose(samples: Sequence[int], limit: Limit) -> Kept | None:
            self._record.step("choose precisions")
            return chooser(samples, limit.times(self._caution))

        if trial.engine.gpu and (loss := study.loss(safe, study.everything)).error <= RUINOUS_ERROR:
            yield Repair(safe, (), (), None, loss)
        yield from cautious_plans(study.everything, study.limit, choose, study.loss)

    def failure(self, fix: Fix) -> Fix | None:
        """None if a fault of the engine stood in the way, and not the limit."""
        if not self._out_of_reach:
            return None
        return dataclasses.replace(
            fix,
            status="not fixed",
            summary="No choice of nodes in FP32 comes close enough, so no model was written.",
            next_step=words.unreachable(converted=not self._solver.problem.config.precision),
        )

    def _loss_of(self, result: GradedDraft) -> tuple[Loss, bool]:
        """The draft's loss, and whether it is simulated, as for a CPU engine that skips Casts."""
        verifier, study = self._solver.verifier, self._study
        engine = verifier.inputs[0].trial.engine
        if not engine.cannot_run:
            measured = study.beside_float(verifier.outputs(result.draft))
            if engine.gpu or not study.limit.allows(measured):
                return measured, False
        return study.beside_float(verifier.outputs(result.draft, simulated=True)), True

    def _described(self, repair: Repair[Kept], loss: Loss, *, simulated: bool) -> Conversion:
        unseen = repair.held_out_loss
        return dataclasses.replace(
            words.graded(
                self._solver.problem, self._study, loss, simulated=simulated, nearest=None
            ),
            chosen_on=len(repair.chosen_on),
            held_out=len(repair.held_out),
            held_out_error=finite_or_none(unseen.error) if unseen else None,
        )
