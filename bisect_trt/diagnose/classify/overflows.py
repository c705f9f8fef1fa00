"""Overflow in many places at once, as in every layer of a transformer.

Each place alone ruins the outputs, so curing one proves nothing. They are found by the reference,
and proven together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bisect_trt.diagnose.classify import number_formats
from bisect_trt.diagnose.classify.wrong_values import Circumstances
from bisect_trt.diagnose.explain import describe
from bisect_trt.diagnose.record import Fault, Record
from bisect_trt.experiment import Outcome, Status
from bisect_trt.findings import Evidence, Finding
from bisect_trt.graph.index import Graph, clusters, spread
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial.trial import Observation, Trial

_MOST_REGIONS_TRIED_APART = 8


def forced_by_range(trials: Sequence[Trial]) -> set[int]:
    """The nodes that touch a value beyond their type, less those where that does no harm.

    The test is the reference held strictly to each type, not the engine: a fusion that happens to
    hide an overflow today may be gone in the next build.
    """
    touching = [number_formats.out_of_range(trial) for trial in trials]
    kept = set().union(*touching)
    for region in _regions(trials[0].graph, kept):
        trial = trials[max(range(len(trials)), key=lambda i: len(touching[i] & region))]
        found = _held_strictly(trial, kept - region).comparisons
        if len(found) == len(trial.outputs) and all(each.right for each in found.values()):
            kept -= region
    return kept


def widen_all(
    trial: Trial, observation: Observation, about: Circumstances, record: Record
) -> tuple[Trial, Observation]:
    """Records several overflows as one finding. Returns what is left to search."""
    causes = number_formats.overflows(trial) if trial.expected.low_precision else []
    if len(causes) < 2:
        return trial, observation
    record.step("ranges")
    forced = forced_by_range([trial])
    causes = [cause for cause in causes if cause.node in forced]
    if len(causes) < 2:
        return trial, observation
    # A Cast in the middle of a fusion can break the build, and one node further on may not.
    for nodes in (forced, spread(forced, trial.graph.readers, 1)):
        widened = trial.but(widened=trial.experiment.widened | nodes)
        if not (after := widened.observe()).outcome.failed:
            break
    if after.match(observation.symptom) in (Match.SAME, Match.BROKEN):
        return trial, observation

    strict = _held_strictly(trial, set())
    alike = strict.match(observation.symptom) is Match.SAME
    message = f"{causes[0].message}. In all, {len(causes)} nodes overflow"
    rest = "that error leaves the outputs" if after.symptom else "the outputs agree"
    culprits = frozenset(cause.node for cause in causes)
    finding = Finding(
        "precision",
        proven=alike and not after.symptom,
        nodes=describe.node_infos(trial, culprits),
        first_bad_tensor=trial.graph.writes[causes[0].node][0],
        summary=f"{message}.",
        cause="overflow",
        message=message,
        affected_outputs=tuple(observation.symptom.wrong),
        output_errors=describe.measurements(observation.comparisons),
        evidence=(
            Evidence("reference_shows_it", alike, "held to that type, the reference errs alike"),
            Evidence("float32_cures", True, f"with these and their readers in FP32, {rest}"),
        ),
        shapes=about.shapes,
        remarks=tuple(f"{cause.message}." for cause in causes[1:]),
        next_step="`bisect-trt fix` keeps these nodes in FP32.",
    )
    record.add(Fault(finding, trial, trial.cut([causes[0].node]), culprits, observation), "diverge")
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


def _held_strictly(trial: Trial, widened: set[int]) -> Observation:
    tensors = trial.expected.held_strictly(frozenset(widened))
    return trial.judge(Outcome(Status.RAN, tensors))
