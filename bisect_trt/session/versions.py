"""Diagnoses under one interpreter, and asks every other whether it shows the same findings."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from bisect_trt.diagnose.explain.wording import engine_title
from bisect_trt.diagnose.problem import Problem, Workshop
from bisect_trt.diagnose.record import Case, Casebook
from bisect_trt.diagnose.steps import diagnose
from bisect_trt.experiment import Form, Status
from bisect_trt.findings import VersionResult
from bisect_trt.session.start import Equipment
from bisect_trt.trial import repeats as flaky
from bisect_trt.trial.context import Lab
from bisect_trt.trial.trial import Scene

_FINE = ("right", "builds")


def diagnose_under_each(
    problem: Problem, workshops: Mapping[str, Workshop], equipment: Equipment, book: Casebook
) -> Workshop:
    """Takes the interpreters in order until one has a fault, and returns that one's workshop."""
    results = []
    for diagnosed in workshops:
        workshop = workshops[diagnosed]
        workshop.bench.on_build = book.built
        book.set(environment=equipment.environment(workshop), complete=False)
        results.append(diagnose(problem, workshop, book))
        if book.cases:
            break
    if len(workshops) > 1 and not book.cases:
        titles = " and ".join(engine_title(each.bench.engine.info) for each in workshops.values())
        book.close("agree", f"{titles} agree with the reference.")
        if unsure := next((result for result in results if result.verdict != "agree"), None):
            book.close(unsure.verdict, unsure.summary, unsure.next_step)
            book.set(environment=unsure.environment, complete=unsure.complete, checklist=())
    if len(workshops) > 1 and book.cases:
        book.step("compare versions")
        labs = {python: other.lab(problem.graph, book) for python, other in workshops.items()}
        for number, case in enumerate(book.cases):
            if case.finding.kind not in ("model", "export"):
                rows = tuple(_result(case, python, lab) for python, lab in labs.items())
                book.amend(number, versions=rows, **_advice(rows, diagnosed, labs))
    return workshop


def _result(case: Case, python: str, lab: Lab) -> VersionResult:
    """The minimal model first, since it is quick, and then the whole one."""
    # A fault that comes and goes is gone only after as many repeats as the search needed.
    found = case.scene.lab
    lab = dataclasses.replace(
        lab, runs_to_pass=found.runs_to_pass, builds_to_pass=found.builds_to_pass
    )

    def state(scene: Scene | None) -> str:
        if scene is None:
            return "unknown"
        again = Scene(lab, scene.experiment, scene.spans)
        sighting = again.observe()
        if sighting.outcome.status is Status.RAN and not sighting.symptom:
            sighting = flaky.repeat_runs(again, sighting)[0]  # It may only have become rarer.
        status = sighting.outcome.status
        if status in (Status.OUT_OF_MEMORY, Status.HARNESS_ERROR):
            return "unknown"
        if status is not Status.RAN:
            return "builds" if status is Status.BUILT else "fails"
        judged = all(each.right for each in sighting.comparisons.values())
        return "wrong" if sighting.symptom else "right" if judged else "unknown"

    as_saved = case.scene.but(form=Form.FILE)
    return VersionResult(python, engine_title(lab.engine), state(case.cut), state(as_saved))


def _advice(
    rows: tuple[VersionResult, ...], faulty: str, labs: Mapping[str, Lab]
) -> dict[str, str]:
    fine = [row for row in rows if row.whole in _FINE]
    if not fine or any(row.python == faulty for row in fine):
        return {}
    engine, best = labs[faulty].engine, labs[fine[-1].python].engine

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
