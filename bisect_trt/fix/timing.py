"""Times a fix beside what the user would otherwise deploy."""

from __future__ import annotations

import dataclasses

from bisect_trt.core.findings import Fix
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.remedy import Remedy
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.verifier import Verifier
from bisect_trt.fix.verifier.grade import GradedDraft
from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import total_bytes
from bisect_trt.session.start import Session
from bisect_trt.system.memory import LARGE_WEIGHTS


def timed(fix: Fix, solver: Solver, result: GradedDraft, session: Session, record: Record) -> Fix:
    """Back to back, so that the figures can be compared."""
    problem, verifier, draft = solver.problem, solver.verifier, result.draft
    if session.engine.cannot_run:
        return fix
    after, before = verifier.latency(draft, as_deployed=True), None
    if solver.original.grade.outputs and (draft.plan or draft.kept):  # Or it is the same engine.
        before = verifier.latency(solver.original.draft, as_deployed=True)

    in_float32 = None
    if problem.config.precision:
        config = problem.config.unconstrained().but(precision="", also_bf16=False)
        unconverted = Draft((), problem, problem.graph, config)
        in_float32 = verifier.latency(unconverted, as_deployed=True)
    elif problem.conversion.original:
        in_float32 = latency_in_float(problem.conversion.original, problem, session, record)
    # With its weights in FP32, a large model would need twice the memory of any other build.
    affordable = total_bytes(problem.graph.model.graph) < LARGE_WEIGHTS
    if in_float32 is None and (draft.kept or problem.config.precision) and affordable:
        everything = Remedy("float32", tuple(node.name for node in draft.problem.graph.nodes))
        if wide := solver.drafter.draft((*draft.plan, everything)):
            in_float32 = verifier.latency(wide, as_deployed=True)
    return dataclasses.replace(
        fix, latency_before=before, latency_after=after, latency_float32=in_float32
    )


def latency_in_float(
    original: Graph, problem: Problem, session: Session, record: Record
) -> float | None:
    """The latency of the float model, if it takes the same inputs and builds."""
    if original.inputs != problem.graph.inputs:
        return None
    own_record = Record(record.budget, parent=record)
    problem = dataclasses.replace(problem, graph=original, config=problem.config.but(precision=""))
    return latency_as_it_is(WholeModel(session.context(original, own_record), problem), session)


def latency_as_it_is(model: WholeModel, session: Session) -> float | None:
    unchanged = Draft((), model.problem, model.problem.graph, model.problem.config)
    return Verifier(model, session).latency(unchanged, as_deployed=True)
