"""Finds one fault after another, putting each right, until the outputs agree."""

from __future__ import annotations

import dataclasses

from bisect_trt.diagnose.classify import overflows as ranges
from bisect_trt.diagnose.classify import race as races
from bisect_trt.diagnose.classify import wrong_values as explain
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.hunt import Culprit, hunt
from bisect_trt.diagnose.locate.locator import Lead
from bisect_trt.diagnose.prove import Standing, prove, without_fault
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reduce.alike import nodes_of
from bisect_trt.diagnose.reduce.places import Places
from bisect_trt.errors import InconclusiveError
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.trial.trial import Observation, Trial

_MOST_FAULTS = 10


def find_faults(
    trial: Trial, observation: Observation, about: explain.Circumstances, record: Record
) -> None:
    _check_reference(trial, observation.symptom)
    trial, observation = ranges.widen_all(trial, observation, about, record)
    if not observation.symptom:
        return
    leads: list[Lead] = []
    if trial.context.runs_differ and races.settle(trial, observation, about, record, leads):
        return
    pending = [(trial, observation, observation.symptom, True)]
    masked: list[Culprit] = []
    found: list[frozenset[int]] = []
    repeated: list[Places] = []
    faults = len(record.faults)
    while pending:
        current, seen, symptom, users_outputs = pending.pop()
        current, seen, symptom = _put_right(current, seen, symptom, found)
        if not symptom:
            continue
        known = (each.next_culprit(current, seen, symptom) for each in repeated)
        if (culprit := next(filter(None, known), None)) is None:
            if faults >= _MOST_FAULTS:
                raise InconclusiveError(f"The search stopped after {_MOST_FAULTS} faults.")
            first = leads if current is trial else ()
            culprit = hunt(current, seen, symptom, about.good, first)
        if culprit is None:
            raise InconclusiveError(
                f"No node could be shown to make {listing(symptom.wrong)} wrong.",
                "Try --strategy binary, or another input.",
            )
        proof = culprit.proof
        repeats = next((each for each in repeated if each.place_of(culprit)), None)
        is_new = culprit.nodes not in found
        faults += repeats is None or not is_new
        found.append(culprit.nodes)
        if repeats is None and is_new and (proof.remaining or proof.more_upstream):
            taken = nodes_of(place for each in repeated for place in each.cuts).union(*found)
            if repeats := Places.of(trial, culprit, taken):
                repeated.append(repeats)
        if proof.standing is Standing.MASKED:
            masked.append(culprit)
        elif is_new:
            # Upstream of another fault we compare at tensors of our own choosing, which are marks.
            marked = not users_outputs and not set(current.outputs).isdisjoint(
                current.graph.written_by(culprit.nodes)
            )
            if repeats is None or not repeats.shown:
                explain.record(culprit, about, record, doubt=marked)
            if repeats is not None and (place := repeats.place_of(culprit)):
                repeats.add(place, record)
        if proof.cured is not None and proof.remaining:
            pending.append((proof.cured, proof.cured.observe(), proof.remaining, users_outputs))
        if (
            proof.more_upstream
            and (above := _upstream(culprit))
            and (seen := above.observe()).symptom
        ):
            pending.append((above, seen, seen.symptom, False))
    for repeats in repeated:
        repeats.finish(observation.symptom, record)
    for culprit in masked:
        if not any(culprit.nodes <= fault.nodes for fault in record.faults):
            _unmask(trial, culprit, masked, about, record)
    if not record.faults:
        raise InconclusiveError(
            "Several nodes can be wrong, and none could be tied to the outputs."
        )


def _check_reference(trial: Trial, symptom: Symptom) -> None:
    again = trial.expected.ask(symptom.wrong, Question()).tensors
    if any(found.wrong for found in trial.expected.judge(again).values()):
        raise InconclusiveError("The reference gives different answers from run to run.")


def _put_right(
    trial: Trial, seen: Observation, symptom: Symptom, found: list[frozenset[int]]
) -> tuple[Trial, Observation, Symptom]:
    """A fault that was found in another trial may reach this one's outputs too, by another path."""
    cured = trial
    for nodes in found:
        if nodes <= cured.nodes and not nodes <= cured.experiment.widened:
            cured = without_fault(cured, nodes)[0] or cured
    if cured is trial or (after := cured.observe()).outcome.failed:
        return trial, seen, symptom
    still = {name: wrong for name, wrong in after.symptom.wrong.items() if name in symptom.wrong}
    return cured, after, Symptom(still)


def _upstream(culprit: Culprit) -> Trial | None:
    """The part of the trial that a splice at this fault cuts off."""
    trial, graph = culprit.trial, culprit.trial.graph
    inputs = [
        name
        for name in graph.read_by(culprit.nodes)
        if name not in trial.given
        and graph.can_mark(name)
        and graph.producer[name] not in culprit.nodes
    ]
    return trial.cut(graph.ancestors(inputs, trial.given), inputs)


def _unmask(
    trial: Trial,
    culprit: Culprit,
    masked: list[Culprit],
    about: explain.Circumstances,
    record: Record,
) -> None:
    """Another fault gave the same symptom. With all others put right, this one must show alone."""
    alone: Trial | None = trial
    for nodes in (*(fault.nodes for fault in record.faults), *(other.nodes for other in masked)):
        if alone is not None and nodes != culprit.nodes and nodes <= alone.nodes:
            alone = without_fault(alone, nodes)[0]
    if alone is not None and culprit.cut is not None and culprit.nodes <= alone.nodes:
        seen, cut = alone.observe(), culprit.cut
        if seen.symptom:
            proof = prove(alone, seen.symptom, culprit.nodes, cut.values, cut.part.keep)
            if proof.standing is Standing.CAUSE:
                changes = {
                    "scene": alone,
                    "sighting": seen,
                    "symptom": seen.symptom,
                    "proof": proof,
                }
                explain.record(dataclasses.replace(culprit, **changes), about, record)  # type: ignore[arg-type]
                return
    record.warn(
        f"{culprit.target} can be wrong when it is looked at, but putting it right changes nothing "
        "in your outputs, so it was set aside. Run again once the rest is fixed."
    )
