"""Runs a request from start to end: the diagnosis, and what is done with it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.pictures import illustrate
from bisect_trt.diagnose.problem import NOTHING_GIVEN, Given, Problem, Session
from bisect_trt.diagnose.record import Record
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.keys import file_digest
from bisect_trt.errors import BisectError, InconclusiveError
from bisect_trt.findings import Findings
from bisect_trt.fix.advice import advise
from bisect_trt.request import Request
from bisect_trt.session.load import read_problem
from bisect_trt.session.start import Equipment, equip, unsupported_settings
from bisect_trt.session.versions import diagnose_under_each

Afterwards = Callable[[Problem, Session, Record], None]


def investigate(
    request: Request,
    budget: Budget,
    record: Record,
    log: Path | None = None,
    afterwards: Afterwards | None = None,
    saved: Findings | None = None,
    given: Given = NOTHING_GIVEN,
    full_pictures: bool = False,
) -> Findings:
    """`afterwards` runs while the engines are still up. `saved` stands in for the diagnosis."""
    with equip(request, budget, log) as equipment:
        problem, sessions = _set_up(equipment, record, given)
        try:
            if saved is None:
                session = diagnose_under_each(problem, sessions, equipment, record)
                advise(problem, session, record)
            else:
                session = next(iter(sessions.values()))
                session.engines.on_build = record.built
                record.adopt(saved)
                record.set(environment=equipment.environment(session))
            if afterwards is not None:
                afterwards(problem, session, record)
            with contextlib.suppress(InconclusiveError):  # The verdict stands without them.
                illustrate(record, full_pictures)
        except InconclusiveError as stop:
            record.cut_short(stop.problem, stop.next_step)
    for journal in (each.engines.journal for each in sessions.values()):
        if journal and journal.store.trouble:
            record.note(
                f"The journal in {journal.store.folder} is incomplete: {journal.store.trouble}."
            )
    return record.findings()


def _set_up(
    equipment: Equipment, record: Record, given: Given
) -> tuple[Problem, dict[str, Session]]:
    request = equipment.request
    notes: list[str] = []
    try:  # The engines start while the model loads, but an error in the model is told first.
        sessions = {
            python: equipment.session(python, given.candidate) for python in request.python or ("",)
        }
    except BisectError:
        read_problem(request, equipment.scratch, notes, given)
        raise
    problem = read_problem(request, equipment.scratch, notes, given)
    engine = next(iter(sessions.values())).engines.engine.info
    unhonoured = (*problem.unhonoured, *unsupported_settings(problem, engine))
    if unhonoured:
        record.warn(f"Could not honour {listing(unhonoured, 12)}.")
    if precision := problem.config.precision:
        by_flag = engine.lowers_by_flag(problem.config)
        how = "set the builder flag" if by_flag else "converted the model, all but its interface"
        notes.append(f"--{precision} {how}. The reference runs the FP32 original.")
    for note in notes:
        record.note(note)
    record.set(model=_identify(request.model, problem), flags=request.flags(saved=True))
    return dataclasses.replace(problem, unhonoured=unhonoured), sessions


def _identify(path: Path, problem: Problem) -> dict[str, str]:
    return {"path": str(path), "sha256": file_digest(path), "nodes": str(len(problem.graph.nodes))}
