"""Diagnoses under one interpreter, and asks every other whether it shows the same findings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from bisect_trt.diagnose.explain.wording import engine_title
from bisect_trt.diagnose.problem import Problem, Session
from bisect_trt.diagnose.record import Fault, Record
from bisect_trt.diagnose.steps import diagnose
from bisect_trt.experiment import Form, Status
from bisect_trt.findings import VersionResult
from bisect_trt.session.start import Equipment
from bisect_trt.trial import repeats as flaky
from bisect_trt.trial.context import Context
from bisect_trt.trial.trial import Trial

_FINE = ("right", "builds")


def diagnose_under_each(
    problem: Problem, sessions: Mapping[str, Session], equipment: Equipment, record: Record
) -> Session:
    """Takes the interpreters in order until one has a fault, and returns that one's session."""
    results = []
    for diagnosed in sessions:
        session = sessions[diagnosed]
        session.engines.on_build = record.built
        record.set(environment=equipment.environment(session), complete=False)
        results.append(diagnose(problem, session, record))
        if record.faults:
            break
    if len(sessions) > 1 and not record.faults:
        titles = " and ".join(engine_title(each.engines.engine.info) for each in sessions.values())
        record.close("agree", f"{titles} agree with the reference.")
        if unsure := next((result for result in results if result.verdict != "agree"), None):
            record.close(unsure.verdict, unsure.summary, unsure.next_step)
            record.set(environment=unsure.environment, complete=unsure.complete, checklist=())
    if len(sessions) > 1 and record.faults:
        record.step("compare versions")
        contexts = {
            python: other.context(problem.graph, record) for python, other in sessions.items()
        }
        for number, fault in enumerate(record.faults):
            if fault.finding.kind not in ("model", "export"):
                rows = tuple(
                    _result(fault, python, context) for python, context in contexts.items()
                )
                record.amend(number, versions=rows, **_advice(rows, diagnosed, contexts))
    return session


def _result(fault: Fault, python: str, context: Context) -> VersionResult:
    """The minimal model first, since it is quick, and then the whole one."""
    # A fault that comes and goes is gone only after as many repeats as the search needed.
    found = fault.trial.context
    context = dataclasses.replace(
        context, runs_to_pass=found.runs_to_pass, builds_to_pass=found.builds_to_pass
    )

    def state(trial: Trial | None) -> str:
        if trial is None:
            return "unknown"
        again = Trial(context, trial.experiment, trial.spans)
        observation = again.observe()
        if observation.outcome.status is Status.RAN and not observation.symptom:
            observation = flaky.repeat_runs(again, observation)[0]  # It may only have become rarer.
        status = observation.outcome.status
        if status in (Status.OUT_OF_MEMORY, Status.HARNESS_ERROR):
            return "unknown"
        if status is not Status.RAN:
            return "builds" if status is Status.BUILT else "fails"
        judged = all(each.right for each in observation.comparisons.values())
        return "wrong" if observation.symptom else "right" if judged else "unknown"

    as_saved = fault.trial.but(form=Form.FILE)
    return VersionResult(python, engine_title(context.engine), state(fault.cut), state(as_saved))


def _advice(
    rows: tuple[VersionResult, ...], faulty: str, contexts: Mapping[str, Context]
) -> dict[str, str]:
    fine = [row for row in rows if row.whole in _FINE]
    if not fine or any(row.python == faulty for row in fine):
        return {}
    engine, best = contexts[faulty].engine, contexts[fine[-1].python].engine

    def number(version: str) -> list[int]:
        return [int(part) for part in version.split(".") if part.isdecimal()]

    move = (
        "upgrade" if number(best.version) > number(engine.version) else "stay on or go back to it"
    )
    if best.name != engine.name:
        move = "switch to it"
    broken = "Fails" if fine[-1].whole == "builds" else "Wrong"
    return {
        "next_step": f"{broken} in {engine.version}, {fine[-1].whole} in {best.version}: {move}."
    }
