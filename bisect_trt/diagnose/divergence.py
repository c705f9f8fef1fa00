"""Finds one fault after another, putting each right, until the outputs agree."""

from __future__ import annotations

import dataclasses

from bisect_trt.diagnose import explain, races, ranges
from bisect_trt.diagnose.casebook import Casebook
from bisect_trt.diagnose.describe import listing
from bisect_trt.diagnose.hunt import Culprit, hunt
from bisect_trt.errors import InconclusiveError
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.search.locate import Lead
from bisect_trt.search.prove import Standing, prove, without_fault
from bisect_trt.search.scene import Scene, Sighting

_MOST_FAULTS = 10


def find_faults(scene: Scene, sighting: Sighting, context: explain.Context, book: Casebook) -> None:
    _check_reference(scene, sighting.symptom)
    scene, sighting = ranges.widen_all(scene, sighting, context, book)
    if not sighting.symptom:
        return
    leads: list[Lead] = []
    if scene.lab.runs_differ and races.settle(scene, sighting, context, book, leads):
        return
    pending = [(scene, sighting, sighting.symptom, True)]
    masked: list[Culprit] = []
    while pending:
        if len(book.cases) + len(masked) >= _MOST_FAULTS:
            raise InconclusiveError(f"The search stopped after {_MOST_FAULTS} faults.")
        current, seen, symptom, users_outputs = pending.pop()
        culprit = hunt(current, seen, symptom, context.sibling, leads if current is scene else ())
        if culprit is None:
            raise InconclusiveError(
                f"No node could be shown to make {listing(symptom.wrong)} wrong.",
                "Try --strategy binary, or another input.",
            )
        proof = culprit.proof
        if proof.standing is Standing.MASKED:
            masked.append(culprit)
        else:
            # Upstream of another fault we compare at tensors of our own choosing, which are marks.
            marked = not users_outputs and not set(current.outputs).isdisjoint(
                current.graph.written_by(culprit.nodes)
            )
            explain.record(culprit, context, book, doubt=marked)
        if proof.cured is not None and proof.remaining:
            pending.append((proof.cured, proof.cured.observe(), proof.remaining, users_outputs))
        if (
            proof.more_upstream
            and (above := _upstream(culprit))
            and (seen := above.observe()).symptom
        ):
            pending.append((above, seen, seen.symptom, False))
    for culprit in masked:
        _unmask(scene, culprit, masked, context, book)
    if not book.cases:
        raise InconclusiveError(
            "Several nodes can be wrong, and none could be tied to the outputs."
        )


def _check_reference(scene: Scene, symptom: Symptom) -> None:
    again = scene.truth.ask(symptom.wrong, Question()).tensors
    if any(found.wrong for found in scene.truth.judge(again).values()):
        raise InconclusiveError("The reference gives different answers from run to run.")


def _upstream(culprit: Culprit) -> Scene | None:
    """The part of the scene that a splice at this fault cuts off."""
    scene, graph = culprit.scene, culprit.scene.graph
    inputs = [
        name
        for name in graph.read_by(culprit.nodes)
        if name not in scene.given
        and graph.can_mark(name)
        and graph.producer[name] not in culprit.nodes
    ]
    return scene.cut(graph.ancestors(inputs, scene.given), inputs)


def _unmask(
    scene: Scene, culprit: Culprit, masked: list[Culprit], context: explain.Context, book: Casebook
) -> None:
    """Another fault gave the same symptom. With all others put right, this one must show alone."""
    alone: Scene | None = scene
    for nodes in (*(case.nodes for case in book.cases), *(other.nodes for other in masked)):
        if alone is not None and nodes != culprit.nodes and nodes <= alone.nodes:
            alone = without_fault(alone, nodes)[0]
    if alone is not None and culprit.cut is not None and culprit.nodes <= alone.nodes:
        seen, shown = alone.observe(), culprit.cut.sighting
        if seen.symptom:
            wrong = {name: shown.tensors[name] for name in shown.comparisons}
            proof = prove(alone, seen.symptom, culprit.nodes, wrong, culprit.cut.part.keep)
            if proof.standing is Standing.CAUSE:
                changes = {
                    "scene": alone,
                    "sighting": seen,
                    "symptom": seen.symptom,
                    "proof": proof,
                }
                explain.record(dataclasses.replace(culprit, **changes), context, book)  # type: ignore[arg-type]
                return
    book.warn(
        f"{culprit.target} can be wrong when it is looked at, but putting it right changes nothing "
        "in your outputs, so it was set aside. Run again once the rest is fixed."
    )
