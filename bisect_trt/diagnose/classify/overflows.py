"""Overflow in many places at once, as in every layer of a transformer.

Each place alone ruins the outputs, so curing one proves nothing. They are found by the reference,
and proven together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.classify import number_formats
from bisect_trt.diagnose.fault import Cause, Circumstances, Fault
from bisect_trt.diagnose.locate.pieces import Piece
from bisect_trt.diagnose.prove import in_float32, is_all_of
from bisect_trt.graph.index import Graph, clusters, spread
from bisect_trt.numerics.compare import State
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.trial import Observation, Repeats, Trial

_MOST_REGIONS_TRIED_APART = 8


@dataclass(frozen=True, eq=False)
class Overflows(Fault):
    causes: tuple[Cause, ...] = ()
    reference_shows_it: bool = False
    more_is_wrong: bool = False  # With them all in FP32.


def forced_by_range(trials: Sequence[Trial]) -> set[int]:
    """The nodes that touch a value beyond their type, less those where that does no harm.

    The test is the reference held strictly to each type, not the engine: a fusion that happens to
    hide an overflow today may be gone in the next build.
    """
    touching = [number_formats.out_of_range(trial) for trial in trials]
    kept = set().union(*touching)
    for region in _regions(trials[0].graph, kept):
        trial = trials[max(range(len(trials)), key=lambda i: len(touching[i] & region))]
        found = in_own_types(trial, kept - region).comparisons
        if len(found) == len(trial.outputs) and all(each.right for each in found.values()):
            kept -= region
    return kept


def overflowing_piece(trial: Trial, symptom: Symptom) -> Piece | None:
    """The one node at which the reference shows an overflow, if that gives all of the symptom.

    On a large model this spares the marked build that would find it. No other node is cleared, so
    the proof is made in the whole model.
    """
    expected = trial.expected
    if any(wrong.comparison.state is not State.NON_FINITE for wrong in symptom.wrong.values()):
        return None
    if not expected.low_precision or expected.cheap or trial.repeats != Repeats():
        return None
    if trial.context.options.binary:
        return None
    causes = number_formats.overflows(trial)
    if len(causes) != 1:
        return None
    trial.listener.step("locate")
    if (cut := trial.cut([causes[0].node])) is None:
        return None
    values = {name: wrong.actual for name, wrong in cut.observe().symptom.wrong.items()}
    if not values or not is_all_of(symptom, trial.replay(values)):
        return None
    return Piece(frozenset({causes[0].node}), next(iter(values)), values, cleared=frozenset())


def widen_all(
    trial: Trial, observed: Observation, about: Circumstances
) -> tuple[list[Overflows], Trial, Observation]:
    """Several overflows as one fault, if there are any, and what is left to search."""
    causes = number_formats.overflows(trial) if trial.expected.low_precision else []
    if len(causes) < 2:
        return [], trial, observed
    trial.listener.step("ranges")
    forced = forced_by_range([trial])
    causes = [cause for cause in causes if cause.node in forced]
    if len(causes) < 2:
        return [], trial, observed
    # A Cast in the middle of a fusion can break the build, and one node further on may not.
    for nodes in (forced, spread(forced, trial.graph.readers, 1)):
        widened = trial.but(widened=trial.experiment.widened | nodes)
        if not trial.experiment.config.precision:  # Then the outputs are in 16 bits themselves.
            widened = in_float32(trial, nodes)
        after = widened.observe()
        if not after.outcome.failed:
            break
    if after.match(observed.symptom) in (Match.SAME, Match.BROKEN):
        return [], trial, observed

    alike = in_own_types(trial, set()).match(observed.symptom) is Match.SAME
    more, culprits = bool(after.symptom), frozenset(cause.node for cause in causes)
    fault = Overflows(
        trial, "precision", culprits, alike and not more, observed, shapes=about.shapes
    )
    fault = replace(fault, cut=trial.cut([causes[0].node]), cause=causes[0], causes=tuple(causes))
    return [replace(fault, reference_shows_it=alike, more_is_wrong=more)], widened, after


def _regions(graph: Graph, nodes: set[int]) -> list[set[int]]:
    """Connected groups. A deep model repeats them, and then those alike are tried together."""
    regions = list(clusters(nodes, graph.neighbours))
    if len(regions) <= _MOST_REGIONS_TRIED_APART:
        return regions
    alike: dict[frozenset[str], set[int]] = defaultdict(set)
    for region in regions:
        alike[frozenset(graph.nodes[index].op_type for index in region)] |= region
    return list(alike.values())


def in_own_types(trial: Trial, widened: set[int]) -> Observation:
    tensors = trial.expected.in_own_types(frozenset(widened))
    return trial.judge(Outcome(Status.RAN, tensors))
