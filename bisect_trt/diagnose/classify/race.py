"""For a fault that differs from run to run in a large model: where the runs first part."""

from __future__ import annotations

import dataclasses

from bisect_trt.diagnose.classify.wrong_values import Context
from bisect_trt.diagnose.explain import describe, wording
from bisect_trt.diagnose.locate.locator import Lead
from bisect_trt.diagnose.locate.races import Trail, is_large, wobble
from bisect_trt.diagnose.locate.triggers import victim_of
from bisect_trt.diagnose.record import Case, Casebook
from bisect_trt.diagnose.reduce.isolate import isolate
from bisect_trt.findings import Evidence, Finding
from bisect_trt.trial.trial import Scene, Sighting

_MOST_NAMED = 48


def settle(
    scene: Scene, sighting: Sighting, context: Context, book: Casebook, leads: list[Lead]
) -> bool:
    """Records the fault if it needs the whole model. If a cut shows it, that goes into `leads`."""
    if not is_large(scene):
        return False
    book.step("locate")
    trail = Trail(scene, victim_of(scene, sighting.symptom.wrong))
    if not trail.find_block():
        return False
    _announce(trail, book)
    book.step("cut out")
    trail.foresee_narrowing()
    lead = Lead(frozenset(trail.suspects), trail.target, growth=1)
    if isolate(scene, lead, sighting.outcome.layers, (), ()) is not None:
        leads.append(lead)
        return False
    book.step("locate")
    trail.narrow()
    _announce(trail, book)
    if len(trail.suspects) > _MOST_NAMED:
        return False

    finding = _finding(trail, sighting, context)
    number = book.add(
        Case(finding, scene, None, frozenset(trail.suspects), sighting, trail.moved), "diverge"
    )
    book.step("explain")
    if cure := next((name for name in trail.hiders if _cures(scene, name)), None):
        finding = dataclasses.replace(finding, hidden_by=(cure,))
        book.amend(number, hidden_by=(cure,), **wording.of_divergence(finding, scene.lab.engine))
    return True


def _announce(trail: Trail, book: Casebook) -> None:
    book.suspects([trail.scene.graph.nodes[index].name for index in sorted(trail.suspects)])


def _cures(scene: Scene, mark: str) -> bool:
    seen = wobble(scene, [mark])
    return seen is not None and not seen.moved and not scene.observe([mark]).symptom


def _finding(trail: Trail, sighting: Sighting, context: Context) -> Finding:
    scene, target = trail.scene, trail.target
    nodes = describe.node_infos(scene, trail.suspects)
    apart = f", by {trail.moved[target].error:.2g}" if target in trail.moved else ""
    finding = Finding(
        "nondeterministic",
        proven=False,
        nodes=nodes,
        first_bad_tensor=target,
        affected_outputs=tuple(sighting.symptom.wrong),
        output_errors=describe.measurements(sighting.comparisons),
        evidence=(
            Evidence(
                "runs_part_here",
                True,
                f"what goes in is the same in every run, and what comes out differs{apart}",
            ),
            Evidence("cut_fails", False, "no cut shows it: it needs the whole model"),
        ),
        fusion=describe.fusion_around(
            "your engine (wrong)", sighting.outcome.layers, {node.name for node in nodes}
        ),
        rate=context.rate,
        shapes=context.shapes,
        remarks=("Marks inside these nodes hide the fault, so some may be bystanders.",)
        * bool(trail.hiders and len(nodes) > 1),
    )
    return dataclasses.replace(finding, **wording.of_divergence(finding, scene.lab.engine))
