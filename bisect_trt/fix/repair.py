"""`fix`, after the diagnosis: searches for remedies, writes the model, and tells what it cost."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

from bisect_trt.core.experiment import EngineInfo
from bisect_trt.core.findings import Fix
from bisect_trt.diagnose.explain.describe import measurements
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import Setup, WholeModel
from bisect_trt.fix import advice, describe, quantised, random_draws, timing_cache
from bisect_trt.fix.deliver import FileFailsError, deliver
from bisect_trt.fix.general import IN_FLOATS
from bisect_trt.fix.hardest_input import VariedInputFailsError
from bisect_trt.fix.padded import pad_nms
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.split import described as split_words
from bisect_trt.fix.split import find_split
from bisect_trt.fix.split.files import write_split
from bisect_trt.fix.verifier.grade import GradedDraft
from bisect_trt.fix.weak_typing import with_weak_typing_flags
from bisect_trt.fix.within_limit import LimitSearch
from bisect_trt.fix.write import check_free
from bisect_trt.session.start import Session

_MOST_ADDED_INPUTS = 4  # Each costs a whole new conversion.
_VARIED_INPUT_COUNTS = (
    "A first conversion was not finite on an input that we varied from yours, so that input also "
    "decides what stays in FP32."
)
_UNFINISHED = Fix("unverified", "The search for a fix did not end, so no model was written.")


def repair(
    output: Path,
    model: WholeModel,
    session: Session,
    record: Record,
    *,
    allow_unverified: bool = False,
    split: bool = False,
    nms_rows: int | None = None,
) -> None:
    record.set(fix=_UNFINISHED)
    may_write = allow_unverified or not session.engine.cannot_run
    job = _Repair(output, session, record, session.engine, may_write, split, nms_rows)
    record.set(fix=job.run(model))


@dataclass(frozen=True)
class _Repair:
    """One `fix` command. Each way of repairing gives a `Fix`, whether or not it worked."""

    output: Path
    session: Session
    record: Record
    engine: EngineInfo
    may_write: bool
    split: bool
    nms_rows: int | None

    def run(self, model: WholeModel) -> Fix:
        findings = self.record.findings().findings
        if quantised.is_needed(model.problem, self.session, self.record):
            return self._recover_accuracy(model)
        if settled := quantised.already_met(self.record) or describe.out_of_reach(findings):
            return settled
        if not timing_cache.needs_cache(findings):
            return self._change_model(model, with_cache=False)
        check_free(timing_cache.cache_path(self.output))
        good = timing_cache.with_good_cache(model, self.session, self.record)
        if good is None:
            return timing_cache.NO_GOOD_BUILD
        return self._change_model(good, with_cache=True)

    def _recover_accuracy(self, model: WholeModel) -> Fix:
        recoverer = quantised.Recoverer(model, self.session, self.record)
        found = recoverer.search()
        if found is None:
            return recoverer.failure()
        fix = describe.fixed(_UNFINISHED, found.result, found.solver, self.engine)
        fix = self._deliver(fix, found.solver, found.result)
        if self.engine.cannot_run:
            fix = describe.not_run(fix, self.engine)
        return recoverer.described(fix, found)

    def _change_model(self, model: WholeModel, *, with_cache: bool) -> Fix:
        """A varied input on which the conversion overflows joins those that decide what is safe."""
        model = random_draws.with_recorded_draws(model, self.session)
        failed_on: list[Setup] = []
        while True:
            solver = Solver(model, self.session, self.record, failed_on)
            try:
                return self._solve(model, solver, with_cache=with_cache)
            except VariedInputFailsError as error:
                if len(failed_on) == _MOST_ADDED_INPUTS:
                    raise
                failed_on.append(error.setup)
                self.record.note(_VARIED_INPUT_COUNTS)

    def _solve(self, model: WholeModel, solver: Solver, *, with_cache: bool) -> Fix:
        limited = None
        if model.problem.conversion.is_graded:
            limited = LimitSearch(model, solver, self.record)
        is_right = solver.is_right and not with_cache and not _needs_converting(solver, self.engine)
        if is_right and (limited is None or limited.is_met_already()):
            return describe.nothing_to_do(solver, self.engine, self.record)

        fix, works = self._by_remedies(solver, limited, with_cache=with_cache)
        if works:
            return self._with_caveats(fix, model)
        # The parts of a split could not be held to a limit, and would need caches of their own.
        if limited and (missed := limited.failure(fix)):
            return missed
        if limited or with_cache:
            return describe.no_remedy(fix, solver, self.engine, split=False)
        return self._by_last_resorts(fix, model, solver)

    def _by_remedies(
        self, solver: Solver, limited: LimitSearch | None, *, with_cache: bool
    ) -> tuple[Fix, bool]:
        """The fix, and whether it works. The search goes on if a race comes back in the file."""
        solver.search.file_is_checked = self.may_write
        while True:
            fix, result = _searched(solver, limited, self.record)
            if result is None:
                return fix, False
            fix = describe.fixed(fix, result, solver, self.engine)
            fix = dataclasses.replace(fix, conversion=limited.conversion if limited else None)
            if not with_cache:
                with self.session.engines.budget.lifted():
                    fix = with_weak_typing_flags(fix, result, solver, self.engine)
            try:
                return self._deliver(fix, solver, result), True
            except FileFailsError as error:
                if not solver.verifier.reruns.expects_a_race or not result.draft.plan:
                    raise
                solver.search.reject(result.draft, error.grade)

    def _by_last_resorts(self, fix: Fix, model: WholeModel, solver: Solver) -> Fix:
        """Both change how the model is called, so each needs the user's flag."""
        if self.nms_rows:
            padded, fix = pad_nms(solver, self.nms_rows, fix, self.session, self.record)
            if padded is not None:
                fix = padded.told(describe.fixed(fix, padded.result, padded.solver, self.engine))
                return self._with_caveats(self._deliver(fix, padded.solver, padded.result), model)
        found = find_split(solver, model, self.session, self.record) if self.split else None
        if found is None:
            return describe.no_remedy(fix, solver, self.engine, split=self.split)
        describe_part = functools.partial(describe.fixed, fix, engine=self.engine)
        fix = split_words.described(found, self.output, describe_part)
        if self.may_write:
            self.record.step("verify the files")
            with self.session.engines.budget.lifted():
                grade = write_split(found, self.output, model, self.session)
            fix = split_words.as_written(describe.with_grade(fix, grade), found, self.output, grade)
        return self._with_caveats(fix, model)

    def _deliver(self, fix: Fix, solver: Solver, result: GradedDraft) -> Fix:
        if not self.may_write:
            return fix
        return deliver(fix, self.output, solver, result, self.session, self.record)

    def _with_caveats(self, fix: Fix, model: WholeModel) -> Fix:
        if self.engine.cannot_run:
            fix = describe.not_run(fix, self.engine)
        if IN_FLOATS in fix.costs and advice.is_quantised_dynamically(model.problem.graph):
            summary = f"{advice.CONVERT_THE_FLOAT_MODEL} {fix.summary}"
            fix = dataclasses.replace(fix, summary=summary)
        return fix


def _searched(
    solver: Solver, limited: LimitSearch | None, record: Record
) -> tuple[Fix, GradedDraft | None]:
    try:
        result = (limited or solver).solve()
    finally:  # An interrupted search still says what it tried.
        before = measurements(solver.original.grade.outputs)
        attempts = tuple(solver.search.attempts)
        fix = dataclasses.replace(_UNFINISHED, attempts=attempts, before=before)
        record.set(fix=fix)
    return fix, result


def _needs_converting(solver: Solver, engine: EngineInfo) -> bool:
    """Whether a right model must be written all the same, as no builder flag gives its type."""
    config = solver.problem.config
    return bool(config.precision) and not engine.lowers_by_flag(config) and not solver.findings
