"""Saves a draft that has passed, verifies and times the saved file, and only then keeps it."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path

from bisect_trt.core.findings import Fix
from bisect_trt.diagnose.record import Record
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix import describe, hardest_input, random_draws, timing_cache
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.timing import timed
from bisect_trt.fix.verifier.grade import Grade, GradedDraft
from bisect_trt.fix.write import check_free, reopened, staged
from bisect_trt.session.start import Session
from bisect_trt.system.destinations import write_whole
from bisect_trt.thresholds import NOTABLE_ERROR

_ASK_FOR_LESS = (
    f"Rounding moves an output by over {NOTABLE_ERROR:.0%}. If that is too much, add --max-error X."
)


class FileFailsError(InconclusiveError):
    """The written file fails a check that its draft had passed."""

    def __init__(self, grade: Grade) -> None:
        problem = f"The changed model passed, but its file does not: {grade.objection}."
        super().__init__(problem, "Report it with `run --bundle DIR`.")
        self.grade = grade


def deliver(
    fix: Fix, output: Path, solver: Solver, result: GradedDraft, session: Session, record: Record
) -> Fix:
    """Raises `FileFailsError`, and leaves no file, if the saved model does not pass."""
    record.step("verify the file")
    verifier = solver.verifier
    surveys = [each.trial.expected.facts for each in verifier.inputs]
    graph = random_draws.restored(result.draft.graph, solver.problem.random_nodes)
    with staged(graph, surveys, output) as file:
        draft = dataclasses.replace(result.draft, graph=reopened(file, graph, session.scratch))
        with session.engines.budget.lifted():
            draft = random_draws.built_and_recorded(draft, session)
            if cached := timing_cache.needs_cache(record.findings().findings):
                draft = timing_cache.with_own_cache(draft, verifier)
            grade = verifier.as_saved(draft, result.draft)
            if not grade.passed:
                raise FileFailsError(grade)
        # The file's engine is most often still loaded.
        if fix.converted_to and not solver.problem.random_nodes:
            record.step("vary")
            fix = dataclasses.replace(fix, varied=hardest_input.search(draft, verifier, session))
        record.step("measure")
        with contextlib.suppress(InconclusiveError):  # The model matters more than its latency.
            fix = timed(fix, solver, GradedDraft(draft, grade), session, record)
        if cached:
            beside = timing_cache.cache_path(output)
            check_free(beside)
            write_whole(beside, Path(draft.config.timing_cache).read_bytes())
            fix = timing_cache.told_of_cache(fix, beside, record.findings())
    record.withdraw_cautions()
    fix = dataclasses.replace(describe.with_grade(fix, grade), path=str(output))
    unjudged = fix.converted_to and not (
        fix.conversion or solver.problem.judge or solver.problem.held_to_float
    )
    if unjudged and any((each.error or 0) > NOTABLE_ERROR for each in fix.after):
        record.warn(_ASK_FOR_LESS)
    return fix
