"""Says how a search for a fix ended: what was changed, or why nothing was."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from bisect_trt.core.experiment import EngineInfo, Status
from bisect_trt.core.findings import Finding, Fix
from bisect_trt.diagnose.explain.describe import measurements
from bisect_trt.diagnose.record import Record
from bisect_trt.fix import advice, quantised
from bisect_trt.fix.flags import build_flags, takes_profiles
from bisect_trt.fix.kept_nodes import with_kept_nodes
from bisect_trt.fix.remedy import short_listing
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.verifier.grade import Grade, GradedDraft
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import LOW_FLOATS
from bisect_trt.report.text import error_of, worst_first

_ON_A_GPU = "Run the same command on a machine with an NVIDIA GPU"
_NONE_WORKS = {
    0: "No remedy is known for this fault",
    1: "The only remedy that was tried does not work",
    2: "Neither remedy that was tried works",
}


def out_of_reach(findings: Sequence[Finding]) -> Fix | None:
    """The outcome, if one of the faults is of a kind that no change to the model can avoid."""
    for finding in findings:
        if finding.kind in ("model", "export") and not finding.cured_by:
            summary = "The fault is in the model itself, so no equivalent model can avoid it."
            return Fix("not fixed", summary, next_step=finding.next_step)
    for finding in findings:
        if finding.kind == "caller":
            summary = (
                "A mistake in calling the engine gives your outputs, and no model can avoid that."
            )
            return Fix("not fixed", summary, next_step=finding.next_step)
    return None


def with_grade(fix: Fix, grade: Grade) -> Fix:
    """Adds the errors that were measured. With no run, only a conversion's can be simulated."""
    simulated = grade.status is not Status.RAN and bool(fix.converted_to or fix.float32_nodes)
    after = measurements(grade.outputs) if grade.status is Status.RAN or simulated else ()
    return dataclasses.replace(fix, after=after, covers=grade.covers, simulated=simulated)


def nothing_to_do(solver: Solver, engine: EngineInfo, record: Record) -> Fix:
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
    return Fix("not needed", summary, quantised.GIVE_A_LIMIT if unjudged else "")


def no_remedy(fix: Fix, solver: Solver, engine: EngineInfo, *, split: bool) -> Fix:
    tried, graph = len(fix.attempts), solver.problem.graph
    tries = _NONE_WORKS.get(tried, f"None of the {tried} remedies that were tried works")
    if split:
        tries += ", and no split was found"
    stuck = set(solver.search.stuck_at)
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
        summary=f"{tries}, so no model was written.",
        next_step=" ".join(dict.fromkeys(steps)),
    )


def not_run(fix: Fix, engine: EngineInfo) -> Fix:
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


def fixed(fix: Fix, result: GradedDraft, solver: Solver, engine: EngineInfo) -> Fix:
    """Fills in the changes, costs and build flags of a draft that has passed."""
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
    costs = [remedy.cost for remedy in draft.plan if remedy.cost]
    asked = "" if draft.config.precision else problem.config.precision.upper()
    converted_to = asked if _holds_16_bits(draft.graph) else ""
    if converted_to:
        changes.append(f"convert {'the rest' if fix.float32_nodes else 'it'} to {converted_to}")
        steps.append(f"It is converted already, so leave out --{problem.config.precision}.")
    elif asked:
        steps.append(f"It stays in FP32, so leave out --{problem.config.precision}.")
    if asked and (not converted_to or (draft.kept and fix.headroom is None)):
        costs.append(f"Nothing is left to run in {asked}, so it gains no speed.")
    if any(remedy.kind == "output" for remedy in draft.plan):
        steps.append("Give the new output a buffer, and ignore its values.")
    fix = dataclasses.replace(
        fix,
        status="fixed",
        summary="The changed model agrees with the original on ONNX Runtime.",
        next_step=" ".join(steps),
        changes=tuple(changes),
        costs=tuple(dict.fromkeys(costs)),
        converted_to=converted_to,
        flags=flags,
    )
    return with_grade(fix, result.grade) if engine.cannot_run else fix


def _holds_16_bits(graph: Graph) -> bool:
    return any(graph.element_type(name) in LOW_FLOATS for name in graph.types)
