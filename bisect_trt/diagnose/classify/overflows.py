"""Overflow in many places at once, as in every layer of a transformer.

Each place alone ruins the outputs, so curing one proves nothing. They are found by the reference,
and proven together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bisect_trt.diagnose.classify import number_formats
from bisect_trt.diagnose.classify.wrong_values import Context
from bisect_trt.diagnose.explain import describe
from bisect_trt.diagnose.record import Case, Casebook
from bisect_trt.experiment import Outcome, Status
from bisect_trt.findings import Evidence, Finding
from bisect_trt.graph.index import Graph, clusters, spread
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial.trial import Scene, Sighting

_MOST_REGIONS_TRIED_APART = 8


def forced_by_range(scenes: Sequence[Scene]) -> set[int]:
    """The nodes that touch a value beyond their type, less those where that does no harm.

    The test is the reference held strictly to each type, not the engine: a fusion that happens to
    hide an overflow today may be gone in the next build.
    """
    touching = [number_formats.out_of_range(scene) for scene in scenes]
    kept = set().union(*touching)
    for region in _regions(scenes[0].graph, kept):
        scene = scenes[max(range(len(scenes)), key=lambda i: len(touching[i] & region))]
        found = _held_strictly(scene, kept - region).comparisons
        if len(found) == len(scene.outputs) and all(each.right for each in found.values()):
            kept -= region
    return kept


def widen_all(
    scene: Scene, sighting: Sighting, context: Context, book: Casebook
) -> tuple[Scene, Sighting]:
    """Records several overflows as one finding. Returns what is left to search."""
    causes = number_formats.overflows(scene) if scene.truth.low_precision else []
    if len(causes) < 2:
        return scene, sighting
    book.step("ranges")
    forced = forced_by_range([scene])
    causes = [cause for cause in causes if cause.node in forced]
    if len(causes) < 2:
        return scene, sighting
    # A Cast in the middle of a fusion can break the build, and one node further on may not.
    for nodes in (forced, spread(forced, scene.graph.readers, 1)):
        widened = scene.but(widened=scene.experiment.widened | nodes)
        if not (after := widened.observe()).outcome.failed:
            break
    if after.match(sighting.symptom) in (Match.SAME, Match.BROKEN):
        return scene, sighting

    strict = _held_strictly(scene, set())
    alike = strict.match(sighting.symptom) is Match.SAME
    message = f"{causes[0].message}. In all, {len(causes)} nodes overflow"
    rest = "that error leaves the outputs" if after.symptom else "the outputs agree"
    culprits = frozenset(cause.node for cause in causes)
    finding = Finding(
        "precision",
        proven=alike and not after.symptom,
        nodes=describe.node_infos(scene, culprits),
        first_bad_tensor=scene.graph.writes[causes[0].node][0],
        summary=f"{message}.",
        cause="overflow",
        message=message,
        affected_outputs=tuple(sighting.symptom.wrong),
        output_errors=describe.measurements(sighting.comparisons),
        evidence=(
            Evidence("reference_shows_it", alike, "held to that type, the reference errs alike"),
            Evidence("float32_cures", True, f"with these and their readers in FP32, {rest}"),
        ),
        shapes=context.shapes,
        remarks=tuple(f"{cause.message}." for cause in causes[1:]),
        next_step="`bisect-trt fix` keeps these nodes in FP32.",
    )
    book.add(Case(finding, scene, scene.cut([causes[0].node]), culprits, sighting), "diverge")
    return widened, after


def _regions(graph: Graph, nodes: set[int]) -> list[set[int]]:
    """Connected groups. A deep model repeats them, and then those alike are tried together."""
    regions = list(clusters(nodes, graph.neighbours))
    if len(regions) <= _MOST_REGIONS_TRIED_APART:
        return regions
    alike: dict[frozenset[str], set[int]] = defaultdict(set)
    for region in regions:
        alike[frozenset(graph.nodes[index].op_type for index in region)] |= region
    return list(alike.values())


def _held_strictly(scene: Scene, widened: set[int]) -> Sighting:
    tensors = scene.truth.held_strictly(frozenset(widened))
    return scene.sighting(Outcome(Status.RAN, tensors))
