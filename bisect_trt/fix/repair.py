"""`fix`, after the diagnosis: searches for remedies, writes the model, and tells what it cost."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from pathlib import Path

from bisect_trt.core.experiment import EngineInfo, Status
from bisect_trt.core.findings import Fix
from bisect_trt.diagnose.explain.describe import measurements
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix import advice, draws, quantised, timing_cache
from bisect_trt.fix.flags import build_flags, takes_profiles
from bisect_trt.fix.general import IN_FLOATS
from bisect_trt.fix.kept_nodes import with_kept_nodes
from bisect_trt.fix.older import with_older_flags
from bisect_trt.fix.padded import pad_nms
from bisect_trt.fix.remedy import short_listing
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.split import find_split
from bisect_trt.fix.split.described import as_written, described
from bisect_trt.fix.split.files import write_split
from bisect_trt.fix.timing import timed
from bisect_trt.fix.verifier import Grade, Result
from bisect_trt.fix.within_limit import LimitSearch
from bisect_trt.fix.write import check_free, reopened, staged
from bisect_trt.report.text import error_of, worst_first
from bisect_trt.session.start import Session
from bisect_trt.system.destinations import write_whole
from bisect_trt.thresholds import NOTABLE_ERROR

_UNFINISHED = Fix("unverified", "The search for a fix did not end, so no model was written.")
_ON_A_GPU = "Run the same command on a machine with an NVIDIA GPU"
_ASK_FOR_LESS = (
    f"Rounding moves an output by over {NOTABLE_ERROR:.0%}. If that is too much, add --max-error X."
)
_NONE_WORKS = {
    0: "No remedy is known for this fault",
    1: "The only remedy that was tried does not work",
    2: "Neither remedy that was tried works",
}


class _FileFailsError(InconclusiveError):
    """The written file fails a check that its draft had passed."""

    def __init__(self, grade: Grade) -> None:
        problem = f"The changed model passed, but its file does not: {grade.objection}."
        super().__init__(problem, "Report it with `run --bundle DIR`.")
        self.grade = grade


def repair(
    output: Path,
    model: WholeModel,
    session: Session,
    record: Record,
    allow_unverified: bool = False,
    split: bool = False,
    nms_rows: int | None = None,
) -> None:
    record.set(fix=_UNFINISHED)
    findings, engine = record.findings().findings, session.engine
    if quantised.is_needed(model.problem, session, record):
        record.set(fix=_recovered(output, model, session, record, allow_unverified))
        return
    if met := quantised.already_met(record):
        record.set(fix=met)
        return
    in_model = (f for f in findings if f.kind in ("model", "export") and not f.cured_by)
    if beyond := next(in_model, None):
        summary = "The fault is in the model itself, so no equivalent model can avoid it."
        record.set(fix=Fix("not fixed", summary, next_step=beyond.next_step))
        return
    if caller := next((f for f in findings if f.kind == "caller"), None):
        summary = "A mistake in calling the engine gives your outputs, and no model can avoid that."
        record.set(fix=Fix("not fixed", summary, next_step=caller.next_step))
        return

    if cached := timing_cache.needs_cache(findings):
        check_free(timing_cache.cache_path(output))
        if (good := timing_cache.with_good_cache(model, session, record)) is None:
            record.set(fix=timing_cache.NO_GOOD_BUILD)
            return
        model, split = good, False  # The parts of a split would need caches of their own.

    model = draws.with_recorded_draws(model, session)
    solver = Solver(model, session, record)
    limited = LimitSearch(model, solver, record) if model.problem.conversion.is_graded else None
    is_right = solver.is_right and not cached and not _needs_converting(solver, engine)
    if is_right and (limited is None or limited.is_met_already()):
        record.set(fix=_nothing_to_do(solver, engine, record))
        return
    may_write = allow_unverified or not engine.cannot_run
    solver.search.file_is_checked = may_write
    while True:
        fix, result = _searched(solver, limited, record)
        if result is None:
            break
        fix = _described(fix, result, solver, engine)
        fix = dataclasses.replace(fix, conversion=limited.conversion if limited else None)
        try:
            with session.engines.budget.lifted():
                fix = fix if cached else with_older_flags(fix, result, solver, engine)
            fix = _written(fix, output, solver, result, session, record) if may_write else fix
            break
        except _FileFailsError as error:
            if not solver.verifier.expects_a_race or not result.draft.plan:
                raise
            solver.search.reject(result.draft, error.grade)

    if result is None and limited:  # The parts of a split could not be held to the limit.
        record.set(fix=limited.failure(fix) or _no_remedy(fix, solver, engine, split=False))
        return
    padded = None
    if result is None and nms_rows and not cached:
        padded, fix = pad_nms(solver, nms_rows, fix, session, record)
    if padded is not None:
        fix = padded.told(_described(fix, padded.result, padded.solver, engine))
        if may_write:
            fix = _written(fix, output, padded.solver, padded.result, session, record)
    elif result is None and split and (found := find_split(solver, session, record)) is not None:
        fix = described(found, output, functools.partial(_described, fix, engine=engine))
        if may_write:
            record.step("verify the files")
            with session.engines.budget.lifted():
                grade = write_split(found, output, model, session)
            fix = as_written(_checked(fix, grade), output, grade)
    elif result is None:
        record.set(fix=_no_remedy(fix, solver, engine, split))
        return
    fix = _not_run(fix, engine) if engine.cannot_run else fix
    if IN_FLOATS in fix.costs and advice.is_quantised_dynamically(model.problem.graph):
        fix = dataclasses.replace(fix, summary=f"{advice.CONVERT_THE_FLOAT_MODEL} {fix.summary}")
    record.set(fix=fix)


def _searched(
    solver: Solver, limited: LimitSearch | None, record: Record
) -> tuple[Fix, Result | None]:
    try:
        result = (limited or solver).solve()
    finally:  # An interrupted search still says what it tried.
        before = measurements(solver.original.grade.outputs)
        attempts = tuple(solver.search.attempts)
        fix = dataclasses.replace(_UNFINISHED, attempts=attempts, before=before)
        record.set(fix=fix)
    return fix, result


def _recovered(
    output: Path, model: WholeModel, session: Session, record: Record, allow_unverified: bool
) -> Fix:
    recoverer, engine = quantised.Recoverer(model, session, record), session.engine
    if (found := recoverer.search()) is None:
        return recoverer.failure()
    fix = _described(_UNFINISHED, found.result, found.solver, engine)
    if allow_unverified or not engine.cannot_run:
        fix = _written(fix, output, found.solver, found.result, session, record)
    return recoverer.described(_not_run(fix, engine) if engine.cannot_run else fix, found)


def _written(
    fix: Fix, output: Path, solver: Solver, result: Result, session: Session, record: Record
) -> Fix:
    record.step("verify the file")
    verifier = solver.verifier
    surveys = [each.trial.expected.facts for each in verifier.inputs]
    graph = draws.restored(result.draft.graph, solver.problem.random_nodes)
    with staged(graph, surveys, output) as file:
        draft = dataclasses.replace(result.draft, graph=reopened(file, graph, session.scratch))
        with session.engines.budget.lifted():
            draft = draws.built_and_recorded(draft, session)
            if cached := timing_cache.needs_cache(record.findings().findings):
                draft = timing_cache.with_own_cache(draft, verifier)
            if not (grade := verifier.as_saved(draft, result.draft)).passed:
                raise _FileFailsError(grade)
        record.step("measure")  # The file's engine is most often still loaded.
        with contextlib.suppress(InconclusiveError):  # The model matters more than its latency.
            fix = timed(fix, solver, Result(draft, grade), session, record)
        if cached:
            check_free(beside := timing_cache.cache_path(output))
            write_whole(beside, Path(draft.config.timing_cache).read_bytes())
            fix = timing_cache.told_of_cache(fix, beside, record.findings())
    record.withdraw_cautions()
    fix = dataclasses.replace(_checked(fix, grade), path=str(output))
    unjudged = fix.converted_to and not (
        fix.conversion or solver.problem.judge or solver.problem.held_to_float
    )
    if unjudged and any((each.error or 0) > NOTABLE_ERROR for each in fix.after):
        record.warn(_ASK_FOR_LESS)
    return fix


def _checked(fix: Fix, grade: Grade) -> Fix:
    """Of an engine that did not run, only a conversion's error can be told."""
    simulated = grade.status is not Status.RAN and bool(fix.converted_to or fix.float32_nodes)
    after = measurements(grade.outputs) if grade.status is Status.RAN or simulated else ()
    return dataclasses.replace(fix, after=after, covers=grade.covers, simulated=simulated)


def _needs_converting(solver: Solver, engine: EngineInfo) -> bool:
    """Where FP16 is no builder flag, the user has no way to the engine that was right but ours."""
    config = solver.problem.config
    return bool(config.precision) and not engine.lowers_by_flag(config) and not solver.findings


def _nothing_to_do(solver: Solver, engine: EngineInfo, record: Record) -> Fix:
    if solver.original.grade.status is not Status.RAN:
        summary = f"The model builds as it is, but cannot be run: {engine.cannot_run}."
        return Fix("unverified", summary, next_step=f"{_ON_A_GPU}.")
    if solver.findings:
        return Fix(
            "not fixed", "The engine computes what the model says, so the model must change."
        )
    if against := record.objection:
        return Fix("unverified", "No fault is named, so nothing was written.", against.next_step)
    summary = f"{engine.title} gets the model right. Nothing was written."
    unjudged = solver.problem.graph.quantizers and not (
        solver.problem.accuracy and solver.problem.accuracy.limit
    )
    return Fix("not needed", summary, quantised.GIVE_A_LIMIT * bool(unjudged))


def _no_remedy(fix: Fix, solver: Solver, engine: EngineInfo, split: bool) -> Fix:
    tried, graph = len(fix.attempts), solver.problem.graph
    tries = _NONE_WORKS.get(tried, f"None of the {tried} remedies that were tried works")
    stuck = set(solver.search.beyond)
    findings = [f for f in solver.findings if stuck & {n.name for n in f.nodes}] or solver.findings
    steps = [step for finding in findings for step in advice.at_the_source(finding, graph, engine)]
    if not split and advice.can_split(findings, solver.verifier.inputs[0].trial):
        steps.append("Add --split to leave that part to ONNX Runtime.")
    if advice.can_pad(findings) and not any("--pad-nms" in each.remedy for each in fix.attempts):
        steps.append("For one engine with padded rows and a count, add --pad-nms ROWS.")
    steps.append("Try another version with --python, or report it: `run --bundle DIR`.")
    return dataclasses.replace(
        fix,
        status="not fixed",
        summary=f"{tries}{', and no split was found' * split}, so no model was written.",
        next_step=" ".join(dict.fromkeys(steps)),
    )


def _not_run(fix: Fix, engine: EngineInfo) -> Fix:
    summary = "A changed model builds, and equals the original on the reference. "
    if fix.converted_to and fix.after:
        error = error_of(worst_first(fix.after)[0])
        summary = f"The {fix.converted_to} model builds, and in simulation is {error} from FP32. "
    if not fix.path:
        return dataclasses.replace(
            fix,
            status="unverified",
            summary=f"{summary}It cannot be run here, so none was written: {engine.cannot_run}.",
            next_step=f"{_ON_A_GPU}, or add --allow-unverified to write it as it is.",
        )
    return dataclasses.replace(
        fix,
        status="unverified",
        summary=f"{summary}It was written, but never run: {engine.cannot_run}.",
        unchecked=(
            "whether the engine starts on a GPU",
            "whether its results are right",
            "its latency",
        ),
        next_step=f"{fix.next_step} Check it with `bisect-trt run` on a machine with a GPU.",
    )


def _described(fix: Fix, result: Result, solver: Solver, engine: EngineInfo) -> Fix:
    draft, problem = result.draft, solver.problem
    fix = with_kept_nodes(fix, draft, solver)
    config = dataclasses.replace(draft.config, timing_cache="")  # It holds for one machine only.
    flags = build_flags(config, draft.problem.profiles, engine, draft.graph)
    steps = ["Build it with the flags above." if flags else "Build it with no special flags."]
    if draft.problem.profiles[1:] and not takes_profiles(engine):
        steps.append("This version's trtexec takes one profile, so the flags give the first.")
    changes = solver.drafter.words(
        tuple(r for r in draft.plan if r.kind not in ("float32", "sums"))
    )
    if wide := [name for name in fix.float32_nodes if name in draft.kept.wide]:
        changes.append(f"keep {short_listing(wide)} in FP32")
    if summed := [name for name in fix.float32_nodes if name in draft.kept.summed]:
        changes.append(f"add up {short_listing(summed)} in FP32")
    if scaled := [name for name in fix.float32_nodes if name in draft.kept.scaled]:
        changes.append(f"scale {short_listing(scaled)} down, and back up in FP32")
    converted_to = "" if draft.config.precision else problem.config.precision.upper()
    if converted_to:
        changes.append(f"convert {'the rest' if draft.kept else 'it'} to {converted_to}")
        steps.append(f"It is converted already, so leave out --{problem.config.precision}.")
    costs = [remedy.cost for remedy in draft.plan if remedy.cost]
    if converted_to and draft.kept and fix.headroom is None:
        costs.append(f"Nothing is left to run in {converted_to}, so it gains no speed.")
    if any(remedy.kind == "output" for remedy in draft.plan):
        steps.append("Give the new output a buffer, and ignore its values.")
    fix = dataclasses.replace(
        fix,
        status="fixed",
        summary="The changed model agrees with the original's reference.",
        next_step=" ".join(steps),
        changes=tuple(changes),
        costs=tuple(dict.fromkeys(costs)),
        converted_to=converted_to,
        flags=flags,
    )
    return _checked(fix, result.grade) if engine.cannot_run else fix
