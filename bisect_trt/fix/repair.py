"""`fix`, after the diagnosis: searches for remedies, writes the model, and tells what it cost."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from bisect_trt.diagnose.classify.overflows import forced_by_range
from bisect_trt.diagnose.explain.describe import listing, measurements
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InconclusiveError
from bisect_trt.experiment import Status
from bisect_trt.findings import Fix
from bisect_trt.fix.draft import Drafter
from bisect_trt.fix.flags import build_flags, layer_precision_flags
from bisect_trt.fix.remedy import Remedy
from bisect_trt.fix.search import Result, Search
from bisect_trt.fix.verifier import Verifier
from bisect_trt.fix.write import staged
from bisect_trt.graph.load import prepare, read_model
from bisect_trt.graph.types import PRECISION_TYPES
from bisect_trt.session.start import Session

_UNFINISHED = Fix("unverified", "The search for a fix did not end, so no model was written.")


def repair(output: Path, model: WholeModel, session: Session, record: Record) -> None:
    record.set(fix=_UNFINISHED)
    problem, findings = model.problem, record.findings().findings
    in_model = (f for f in findings if f.kind in ("model", "export") and not f.cured_by)
    if beyond := next(in_model, None):
        summary = "The fault is in the model itself, so no equivalent model can avoid it."
        record.set(fix=Fix("not fixed", summary, next_step=beyond.next_step))
        return
    if caller := next((f for f in findings if f.kind == "caller"), None):
        summary = "A mistake in calling the engine gives your outputs, and no model can avoid that."
        record.set(fix=Fix("not fixed", summary, next_step=caller.next_step))
        return

    record.step("check the original")
    verifier = Verifier(model, session)
    trial = verifier.checks[0].trial
    _check_verifiable(problem, list(trial.expected.survey.gaps))
    drafter = Drafter(problem, session, trial.expected.facts)
    verifier.expect([finding.rate for finding in findings if finding.rate])
    original = Result(*verifier.begin())
    forced: set[str] = set()
    if trial.expected.low_precision:
        record.step("ranges")
        nodes = forced_by_range([check.trial for check in verifier.checks])
        forced = {problem.graph.nodes[index].name for index in nodes}
    is_right = original.grade.passed and not forced and not any(f.nodes for f in findings)
    if is_right and not _needs_converting(original, session, bool(findings)):
        record.set(fix=_nothing_to_do(original, session, bool(findings)))
        return

    search = Search(drafter, verifier, session, record, forced)
    try:
        result = search.converted_only() if is_right else search.run(original, findings)
    finally:  # An interrupted search still says what it tried.
        before = measurements(original.grade.outputs)
        fix = dataclasses.replace(_UNFINISHED, attempts=tuple(search.attempts), before=before)
        record.set(fix=fix)
    if result is None:
        record.set(fix=_no_remedy(fix))
    elif result.grade.status is not Status.RAN:
        record.set(fix=_only_built(fix, result, session))
    else:
        record.step("measure")
        fix = _measured(_described(fix, result, problem), original, result, drafter, verifier)
        record.step("verify the file")
        with staged(
            result.draft.graph, [c.trial.expected.facts for c in verifier.checks], output
        ) as file:
            as_saved = prepare(read_model(file), file, session.scratch)
            grade = verifier.full(dataclasses.replace(result.draft, graph=as_saved))
            if not grade.passed:
                raise InconclusiveError(
                    f"The changed model works until it is saved as a file: {grade.objection}.",
                    "Report it with `run --bundle DIR`.",
                )
        record.set(fix=dataclasses.replace(fix, path=str(output)))


def _needs_converting(original: Result, session: Session, has_findings: bool) -> bool:
    """Where FP16 is no builder flag, the user has no way to the engine that was right but ours."""
    config = original.draft.config
    by_us = config.precision and not session.engine.lowers_by_flag(config)
    return bool(by_us) and original.grade.status is Status.RAN and not has_findings


def _check_verifiable(problem: Problem, gaps: list[str]) -> None:
    graph = problem.graph
    if unjudged := [*gaps, *(graph.nodes[index].name for index in sorted(graph.random))]:
        raise InconclusiveError(
            f"No fix can be verified, since the reference cannot repeat {listing(unjudged)}.",
            "Export the model without plugins and random operators, or cut it before them.",
        )
    if problem.unhonoured:
        raise InconclusiveError(
            f"No fix can be verified, since our build lacks {listing(problem.unhonoured)}.",
            "Leave those flags out of --trtexec.",
        )


def _nothing_to_do(original: Result, session: Session, has_findings: bool) -> Fix:
    engine = session.engine
    if original.grade.status is not Status.RAN:
        summary = f"The model builds as it is, but cannot be run: {engine.cannot_run}."
        return Fix("unverified", summary, next_step="Run this on a machine with an NVIDIA GPU.")
    if has_findings:
        return Fix(
            "not fixed", "The engine computes what the model says, so the model must change."
        )
    return Fix("not needed", f"{engine.title} gets the model right. Nothing was written.")


def _no_remedy(fix: Fix) -> Fix:
    tried = len(fix.attempts)
    tries = f"None of {tried} tries works" if tried else "No remedy is known for this fault"
    return dataclasses.replace(
        fix,
        status="not fixed",
        summary=f"{tries}, so no model was written.",
        next_step="Try another version with --python, or report it: `run --bundle DIR`.",
    )


def _only_built(fix: Fix, result: Result, session: Session) -> Fix:
    return dataclasses.replace(
        fix,
        summary="A changed model builds, but cannot be verified here, so none was written: "
        f"{session.engine.cannot_run}.",
        changes=tuple(map(str, result.draft.plan)),
        next_step="Run the same command on a machine with an NVIDIA GPU.",
    )


def _described(fix: Fix, result: Result, problem: Problem) -> Fix:
    draft, graph = result.draft, problem.graph
    wide = tuple(dict.fromkeys(n for r in draft.plan if r.kind == "float32" for n in r.names))
    native = (k for k, t in PRECISION_TYPES.items() if t in map(graph.element_type, graph.producer))
    only_float32 = all(remedy.kind == "float32" for remedy in draft.plan)
    flags = build_flags(draft.config, draft.problem.profiles)
    steps = ["Build it with the flags above." if flags else "Build it with no special flags."]
    changes = list(map(str, draft.plan))
    if problem.config.precision and not draft.config.precision:
        changes.append(
            f"convert {'the rest' if wide else 'it'} to {problem.config.precision.upper()}"
        )
        steps.append(f"It is converted already, so leave out --{problem.config.precision}.")
    if any(remedy.kind == "output" for remedy in draft.plan):
        steps.append("Give the new output a buffer, and ignore its values.")
    return dataclasses.replace(
        fix,
        status="fixed",
        summary="The changed model agrees with the original's reference.",
        next_step=" ".join(steps),
        changes=tuple(changes),
        float32_nodes=wide,
        flags=flags,
        older_flags=layer_precision_flags(
            problem.config.precision or next(native, "fp16"), wide if only_float32 else ()
        ),
        after=measurements(result.grade.outputs),
        covers=result.grade.covers,
    )


def _measured(
    fix: Fix, original: Result, result: Result, drafter: Drafter, verifier: Verifier
) -> Fix:
    """Back to back, so that the figures can be compared."""
    everything = tuple(node.name for node in result.draft.problem.graph.nodes)
    plan = (*result.draft.plan, Remedy("float32", everything))
    wide = drafter.draft(plan) if fix.float32_nodes else None
    drafts = (result.draft, original.draft if original.grade.outputs else None, wide)
    after, before, all_wide = (verifier.latency(d, as_deployed=True) if d else None for d in drafts)
    return dataclasses.replace(
        fix, latency_before=before, latency_after=after, latency_float32=all_wide
    )
