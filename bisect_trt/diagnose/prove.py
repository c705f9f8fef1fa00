"""Decides whether nodes that can be wrong are what makes the user's outputs wrong.

Right values spliced in cure the outputs at any later node too, and a cut can create a fault of its
own. So a proof needs the wrong values as well: they must bring back this very symptom. Where the
symptom is no fingerprint (NaN looks like any other NaN), right values just before the nodes must
leave the outputs wrong.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from bisect_trt.core.experiment import Experiment
from bisect_trt.diagnose.locate.stretches import is_faint
from bisect_trt.graph import precision
from bisect_trt.graph.index import spread
from bisect_trt.graph.types import numpy_type
from bisect_trt.numerics.compare import fits
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.thresholds import CLEAR_EXCESS, SLIGHT_OFFSET, TELLING_FACTOR
from bisect_trt.trial import Observation, Trial, flaky

_SPLICE_ATTEMPTS = 3


class Standing(enum.Enum):
    """What a proof has shown of some nodes."""

    CAUSE = "cause"  # Their wrong values give the symptom, and right ones there change it.
    INNOCENT = "innocent"  # They may be wrong, but that is not what spoils the outputs.
    MASKED = "masked"  # Curing it changes too little. Ask again when the other faults are cured.
    UNTESTED = "untested"  # No build with right values there would run.


@dataclass(frozen=True, eq=False)
class Proof:
    """How some nodes stand to a trial's symptom, and the checks that showed it."""

    trial: Trial
    symptom: Symptom
    nodes: frozenset[int]
    wrong_values: Mapping[str, np.ndarray]
    standing: Standing = Standing.INNOCENT
    cured: Trial | None = None  # The trial with the nodes' results put right.
    remaining: Symptom = field(default_factory=lambda: Symptom({}))  # What is wrong even then.
    affected: tuple[str, ...] = ()  # The outputs that these nodes spoil.
    widened: bool = False  # The cure was to run them in FP32, and not a splice.
    same_values: bool = False  # The replay gave the user's wrong values, not just wrong ones.
    survives_right_inputs: bool | None = None  # None if that was not tried.
    more_upstream: bool = False  # Another fault lies before these nodes.


def prove(
    trial: Trial,
    symptom: Symptom,
    nodes: Collection[int],
    wrong: Mapping[str, np.ndarray],
    keep: Collection[str] = (),
    cleared: Collection[int] = (),
    afterwards: Iterable[Experiment | None] = (),
) -> Proof:
    """`wrong` is what `nodes` gave, and `keep` the inner outputs that they need for it.

    `cleared` nodes were right in their pieces. If the wrong values are all of the symptom, those
    are not built again. `afterwards` is what the caller is likely to ask next.
    """
    rest = _with_nodes_spliced_out(trial, set(cleared) - trial.graph.descendants(nodes))
    trial.prefetch(itertools.chain(_likely_builds(rest or trial, symptom, nodes), afterwards))
    wrong, replay = _best_replay(trial, symptom, nodes, wrong, keep)
    if rest and is_all_of(symptom, replay):
        proof = _prove_in(rest, symptom, nodes, wrong, replay)
        if proof.standing is Standing.CAUSE and not (proof.remaining or proof.more_upstream):
            return replace(proof, trial=trial)
    return _prove_in(trial, symptom, nodes, wrong, replay)


def is_all_of(symptom: Symptom, replay: Observation) -> bool:
    """Whether every wrong output has come back, to within rounding."""
    offsets = (_gap_to_symptom(symptom, replay, name) for name in symptom.wrong)
    return replay.match(symptom) is Match.SAME and max(offsets) <= 1


def lost_in_rounding(proof: Proof) -> bool:
    """Whether the symptom and the nodes' effect are both so near rounding that nothing acquits.

    A splice changes the rounding too, and a replay has none of the engine's.
    """
    wrong = (each.comparison for each in proof.symptom.wrong.values())
    if all(found.error <= found.noise for found in wrong):
        return True  # Labels, of which ties change as many, so that any splice may excuse them.
    if not (proof.trial.expected.strict or is_faint(proof.symptom)):
        return False
    effect = proof.trial.held_to(None).replay(proof.wrong_values).symptom.within(proof.symptom)
    return all(each.comparison.excess < CLEAR_EXCESS for each in effect.wrong.values())


def _with_nodes_spliced_out(trial: Trial, nodes: Collection[int]) -> Trial | None:
    graph = trial.graph
    return trial.splice(filter(graph.can_mark, trial.leaving(nodes))) if nodes else None


def _likely_builds(
    trial: Trial, symptom: Symptom, nodes: Collection[int]
) -> Iterator[Experiment | None]:
    if cured := without_fault(trial, nodes)[0]:
        yield cured.asked()
    unsure = not _is_fingerprint(symptom) or is_faint(symptom)
    if unsure and (fed := right_inputs(trial, nodes)):
        yield fed.asked()


def _prove_in(
    trial: Trial,
    symptom: Symptom,
    nodes: Collection[int],
    wrong: Mapping[str, np.ndarray],
    replay: Observation,
) -> Proof:
    proof = _wrong_values_reproduce(Proof(trial, symptom, frozenset(nodes), wrong), replay)
    if proof.standing is Standing.INNOCENT or (attempt := _cure(trial, nodes)) is None:
        return proof
    cured, after, widened = attempt
    if not _is_fingerprint(symptom):  # A NaN looks the same in every run, whatever races behind it.
        if (needed := flaky.repeats_needed(cured, after)) != cured.repeats:
            cured = cured.repeating(needed)
            after = cured.observe()
    proof = _right_values_cure(replace(proof, cured=cured, widened=widened), after)
    if proof.standing is Standing.MASKED:
        return proof

    closest, same = replay, _wrong_in_same_way(symptom, replay)
    if proof.remaining and not widened:
        closest = _run_on_wrong_values(cured, wrong)
        same |= _brought_back_by_candidate(symptom, closest, after)
        proof = _without_faults_of_the_splice(proof, same, replay, closest)
    return _survives_right_inputs(proof, same, closest)


def _wrong_values_reproduce(proof: Proof, replay: Observation) -> Proof:
    """Given to the reference, the nodes' wrong values must spoil some of the same outputs."""
    symptom = proof.symptom

    def spoils(name: str) -> bool:
        # The symptom of a race is its worst run, and the cut's run may have been a milder one.
        found, mild = replay.comparisons.get(name), proof.trial.repeats.runs_differ
        moved = found is not None and found.error > symptom.wrong[name].comparison.noise
        return (mild and moved) or _contributes(symptom, replay, name)

    affected = tuple(filter(spoils, symptom.wrong))
    same = bool(_wrong_in_same_way(symptom, replay))
    standing = Standing.UNTESTED if affected else Standing.INNOCENT
    return replace(proof, standing=standing, affected=affected, same_values=same)


def _right_values_cure(proof: Proof, after: Observation) -> Proof:
    """Right values must move an affected output, if only a little beside a larger fault."""
    symptom, same = proof.symptom, _wrong_in_same_way(proof.symptom, after)
    moved = (
        n
        for n in proof.affected
        if n not in same or _gap_to_symptom(symptom, after, n) > SLIGHT_OFFSET
    )
    proof = replace(proof, remaining=after.symptom.within(symptom))
    if affected := tuple(moved):
        return replace(proof, standing=Standing.CAUSE, affected=affected)
    return replace(proof, standing=Standing.MASKED)


def _without_faults_of_the_splice(
    proof: Proof, same: set[str], replay: Observation, fed_wrong: Observation
) -> Proof:
    """If the replay explains an output's whole error, what remains was made by our splice."""
    symptom, remaining = proof.symptom, dict(proof.remaining.wrong)
    for name in _fingerprints(symptom, same).intersection(remaining, fed_wrong.tensors):
        if _gap_to_symptom(symptom, replay, name) < 1 < _gap_to_symptom(symptom, fed_wrong, name):
            del remaining[name]
    return replace(proof, remaining=Symptom(remaining))


def _survives_right_inputs(proof: Proof, same: set[str], closest: Observation) -> Proof:
    """Feeds the nodes right inputs, unless their wrong values already explain the whole error."""
    proof = replace(proof, same_values=bool(same.intersection(proof.affected)))
    explained = _fingerprints(proof.symptom, same)
    identified = not explained.isdisjoint(proof.affected)
    if identified and all(_gap_to_symptom(proof.symptom, closest, name) <= 1 for name in explained):
        return proof
    return _with_right_inputs(proof, identified=identified)


def _wrong_in_same_way(symptom: Symptom, observed: Observation) -> set[str]:
    return {name for name, match in observed.each(symptom).items() if match is Match.SAME}


def _is_fingerprint(symptom: Symptom) -> bool:
    """Whether the wrong values could hardly come from another fault, as NaN or zeros could."""
    return all(each.distinctive for each in symptom.wrong.values())


def _fingerprints(symptom: Symptom, names: set[str]) -> set[str]:
    return {name for name in names if symptom.wrong[name].distinctive}


def _brought_back_by_candidate(
    symptom: Symptom, fed_wrong: Observation, cured: Observation
) -> set[str]:
    """With a second fault downstream, only the candidate itself can bring the symptom back."""
    offsets = {
        name: _gap_to_symptom(symptom, fed_wrong, name)
        for name in _wrong_in_same_way(symptom, fed_wrong)
    }
    return {n for n in offsets if offsets[n] < _gap_to_symptom(symptom, cured, n) / TELLING_FACTOR}


def _contributes(symptom: Symptom, replay: Observation, name: str) -> bool:
    """One of several faint faults may not reach the threshold alone, yet be much of the error."""
    found, whole = replay.comparisons.get(name), symptom.wrong[name]
    if found is None or not found.right:
        return found is not None and found.wrong
    return whole.error_of(replay.tensors[name], found) > whole.comparison.error / TELLING_FACTOR


def _gap_to_symptom(symptom: Symptom, observation: Observation, name: str) -> float:
    """How far an output is from the user's wrong one. Up to 1 is rounding."""
    recorded, seen = symptom.wrong[name], observation.tensors.get(name)
    if seen is None or seen.shape != recorded.actual.shape or not recorded.distinctive:
        return 0.0 if observation.each(symptom).get(name) is Match.SAME else math.inf
    return recorded.offset(seen)


def _run_on_wrong_values(cured: Trial, wrong: Mapping[str, np.ndarray]) -> Observation:
    """Runs the engine that was built for the splice again, on the wrong values."""
    feeds = dict(cured.experiment.feeds)
    for name, value in wrong.items():
        if name in feeds and value.shape == feeds[name].shape:
            feeds[name] = cured.as_fed(name, value)
    return cured.observe(feeds=feeds)


def without_fault(
    trial: Trial, nodes: Collection[int], *, widen: bool = False
) -> tuple[Trial | None, bool]:
    """The trial with these nodes' results put right, and whether that took FP32 and no splice."""
    graph = trial.graph
    leaving = trial.leaving(nodes)
    if not widen and not _out_of_range(trial, leaving):
        return trial.splice(leaving), False

    def carries_it(index: int) -> list[int]:
        unfit = _out_of_range(trial, graph.writes[index])
        return [r for name in unfit for r in graph.consumers.get(name, ()) if r in trial.nodes]

    region = spread(nodes, carries_it)
    return in_float32(trial, region), True


def in_float32(trial: Trial, nodes: set[int]) -> Trial:
    """Runs these nodes in FP32. An output whose type cannot hold its right value is dropped."""
    made = [name for name in trial.graph.written_by(nodes) if name in trial.outputs]
    lost = _out_of_range(trial, made)
    outputs = tuple(name for name in trial.outputs if name not in lost)
    return trial.but(widened=trial.experiment.widened | nodes, outputs=outputs)


def _out_of_range(trial: Trial, names: Collection[str]) -> list[str]:
    """The tensors whose right values do not fit the type that the candidate holds them in."""
    if not trial.expected.low_precision:
        return []
    graph = trial.graph
    retyped = precision.node_types(graph, trial.experiment)

    def held_as(name: str) -> int:
        return retyped.get(graph.nodes[graph.producer[name]].name) or graph.element_type(name)

    values = trial.expected.values(name for name in names if held_as(name))
    return [name for name, value in values.items() if not fits(value, numpy_type(held_as(name)))]


def _best_replay(
    trial: Trial,
    symptom: Symptom,
    nodes: Collection[int],
    wrong: Mapping[str, np.ndarray],
    keep: Collection[str],
) -> tuple[Mapping[str, np.ndarray], Observation]:
    """Of all that the nodes can be seen to give, what brings back the most of the symptom."""
    replays = []
    for values in itertools.chain([wrong], _with_inner_tensors(trial, nodes, wrong, keep)):
        replay = trial.replay(values)
        replays.append((values, replay))
        if replay.match(symptom) is Match.SAME:
            return values, replay

    def shortfall(replay: Observation) -> tuple[int, float]:
        missed = sum(not _contributes(symptom, replay, name) for name in symptom.wrong)
        return missed, sum(_gap_to_symptom(symptom, replay, name) for name in symptom.wrong)

    return min(replays, key=lambda pair: shortfall(pair[1]))


def _with_inner_tensors(
    trial: Trial, nodes: Collection[int], wrong: Collection[str], keep: Collection[str]
) -> Iterator[Mapping[str, np.ndarray]]:
    """An inner tensor that others read may be wrong too. Its readers may show that, or a mark."""
    graph = trial.graph
    unshown = [name for name in trial.leaving(nodes) if name not in wrong]
    others = trial.nodes.difference(nodes)
    readers = {r for name in unshown for r in graph.consumers.get(name, ()) if r in others}
    if not readers:
        return
    # The cut takes in all that lies between. Otherwise right values would be fed for wrong ones.
    between = graph.descendants(nodes) & graph.ancestors(graph.written_by(readers), trial.given)
    for added in (between - set(nodes), set()):
        shown = [*keep, *wrong, *trial.leaving(added or nodes)]
        wider = trial.cut({*nodes, *added}, shown, untied=graph.ends_in_pair(nodes))
        if wider is not None and (observation := wider.observe()).symptom:
            yield {name: observation.tensors[name] for name in observation.comparisons}


def _cure(trial: Trial, nodes: Collection[int]) -> tuple[Trial, Observation, bool] | None:
    """Puts the nodes' results right. If that breaks the build, tries one node further down."""
    graph, region = trial.graph, set(nodes)

    def inseparable(index: int) -> list[int]:
        blamed_pair = index in nodes and index in graph.dequantizers
        ends = blamed_pair or all(map(graph.can_cut, graph.writes[index]))
        return [] if ends else graph.readers(index)

    widened = False
    for _ in range(_SPLICE_ATTEMPTS):
        region = spread(region, inseparable) & trial.nodes
        cured, widened = without_fault(trial, region, widen=widened)
        if cured is not None and not (after := cured.observe()).outcome.failed:
            return cured, after, widened
        if cured is not None and widened:
            region |= cured.experiment.widened
        region = spread(region, graph.readers, 1)
    return None


def right_inputs(trial: Trial, nodes: Collection[int]) -> Trial | None:
    """The trial with right values just before these nodes. Itself, if it has them already."""
    cut = trial.cut(nodes, untied=trial.graph.ends_in_pair(nodes))
    inputs = [name for name in cut.experiment.feeds if name not in trial.given] if cut else []
    inputs = [name for name in inputs if not trial.graph.is_derived(name)]
    return trial.splice(inputs) if inputs else trial


def _with_right_inputs(proof: Proof, *, identified: bool) -> Proof:
    """Whether the fault outlives right values at the nodes' inputs, and whether these change it."""
    fed, affected = right_inputs(proof.trial, proof.nodes), proof.affected
    if fed is proof.trial:
        return replace(proof, survives_right_inputs=True)
    if fed is None or (observed := fed.observe()).outcome.failed:
        return proof if identified else replace(proof, standing=Standing.UNTESTED)
    survives = bool(
        (observed.symptom.wrong.keys() & affected) - _wrong_in_same_way(proof.remaining, observed)
    )
    upstream = survives and any(_gap_to_symptom(proof.symptom, observed, n) > 1 for n in affected)
    if not identified and not survives:
        drowned = _hidden_by_larger_fault(proof.remaining, observed)
        proof = replace(proof, standing=Standing.MASKED if drowned else Standing.INNOCENT)
    return replace(proof, survives_right_inputs=survives, more_upstream=upstream)


def _hidden_by_larger_fault(remaining: Symptom, observed: Observation) -> bool:
    """On right inputs the nodes still move an output, but far less than another fault does."""
    names = _fingerprints(remaining, _wrong_in_same_way(remaining, observed))
    return any(_gap_to_symptom(remaining, observed, name) > SLIGHT_OFFSET for name in names)
