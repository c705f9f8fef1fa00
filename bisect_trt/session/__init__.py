"""One run, from flags to findings: the diagnosis, and what is done with it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from bisect_trt.core.findings import Findings
from bisect_trt.core.options import Request
from bisect_trt.diagnose import diagnose_without_engine
from bisect_trt.diagnose.explain.pictures import illustrate
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.engines.keys import file_digest, hash_ahead
from bisect_trt.engines.worker.child import in_background
from bisect_trt.errors import BisectError, InconclusiveError, UnfitError
from bisect_trt.session.build_flags import as_this_version_reads
from bisect_trt.session.build_only import BuildingSession, build_under_each
from bisect_trt.session.load import NOTHING_GIVEN, Given, for_engine, read_problem
from bisect_trt.session.start import Session, start_reference_alone, start_sessions
from bisect_trt.session.versions import diagnose_under_each
from bisect_trt.system.scratch import scratch_folder

Afterwards = Callable[[WholeModel, Session, Record], None]


def investigate(
    request: Request,
    record: Record,
    log: Path | None = None,
    afterwards: Afterwards | None = None,
    saved: Findings | None = None,
    given: Given = NOTHING_GIVEN,
    *,
    full_pictures: bool = False,
    advise: Afterwards = lambda model, session, record: None,
    to_cure: bool = False,
    first: Callable[[Problem, Session], None] = lambda problem, session: None,
) -> Findings:
    """`afterwards` runs while the engines are still up. `saved` stands in for the diagnosis.

    `first` may end the run before any build.
    """
    notes: list[str] = []
    with scratch_folder() as scratch, contextlib.ExitStack() as stack:
        failure, unfit = None, None
        try:  # The engines start while the model loads, but an error in the model is told first.
            sessions = start_sessions(request, record, scratch, stack, log, given.candidate)
        except BisectError as error:
            failure = error
        in_background(hash_ahead, request.model)
        problem = replace(read_problem(request, scratch, notes, given), to_cure=to_cure)
        try:
            if failure:
                raise failure
            problem = as_this_version_reads(problem, request, sessions[0].engine, record.warn)
            problem = for_engine(problem, sessions[0].engine, notes, record)
        except UnfitError as error:
            if afterwards or not problem.has_outputs_to_check:
                raise
            sessions, unfit = [start_reference_alone(request, record, scratch, stack, error)], error
        if problem.build_only:
            sessions = [BuildingSession(**vars(each)) for each in sessions]
        session = sessions[0]
        named = {"path": str(request.model), "sha256": file_digest(request.model)}
        record.set(model={**named, "nodes": str(len(problem.graph.nodes))})
        record.set(flags=request.flags(saved=True), notes=tuple(dict.fromkeys(notes)))
        try:
            first(problem, session)
            if unfit:
                record.set(environment=session.environment())
                context = session.context(problem.graph, record)
                diagnose_without_engine(problem, context, record, unfit)
            elif saved is None or problem.build_only:
                examine = build_under_each if problem.build_only else diagnose_under_each
                model, session = examine(problem, sessions, record)
                advise(model, session, record)
            else:
                record.adopt(saved)
                record.set(environment=session.environment())
                model = WholeModel(session.context(problem.graph, record), problem)
            if afterwards is not None:
                afterwards(model, session, record)
            with contextlib.suppress(InconclusiveError):  # The verdict stands without them.
                illustrate(record, thorough=full_pictures)
        except InconclusiveError as stop:
            record.cut_short(stop.problem, stop.next_step)
    _note_journal_trouble(sessions, record)
    return record.findings()


def _note_journal_trouble(sessions: Sequence[Session], record: Record) -> None:
    for store in (each.engines.journal.store for each in sessions if each.engines.journal):
        if store.trouble:
            record.note(f"The journal in {store.folder} is incomplete: {store.trouble}.")
