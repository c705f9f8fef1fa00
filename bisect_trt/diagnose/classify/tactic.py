"""A fault that follows the timing cache: some tactic computes a layer wrongly."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.locate import builds
from bisect_trt.diagnose.locate.builds import Builds, Pick
from bisect_trt.diagnose.locate.good_model import GoodModel
from bisect_trt.diagnose.prove import Proof, Standing, prove
from bisect_trt.diagnose.refusals import find_refusals
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.thresholds import CLEAR_EXCESS
from bisect_trt.trial import Observation, Trial, flaky

_MOST_CUTS = 128  # Each is two builds of one layer, from a cache.


@dataclass(frozen=True, eq=False, kw_only=True)
class BadTactic(Fault):
    builds: Builds
    alone: Observation | None = None  # Of `cut`, which is the most clearly wrong of its layers.
    proof: Proof | None = None
    refused: bool = False  # Its nodes fail alone as the model does.


def follows_the_cache(bad: ModelRun) -> Builds | None:
    trial, observed, rate = bad.trial, bad.observation, bad.rate
    if trial.engine.repeatable_builds or bad.invalid or (rate and rate.varies == "run"):
        return None
    if observed.outcome.failed:
        return builds.fails_by_cache(trial, observed)
    if rate is None:
        rate = flaky.repeat_builds(trial, observed, builds.rebuilds_wanted(trial, observed)).rate
    return builds.compare_builds(trial, observed, rate) if rate else None


def name_tactic(found: Builds) -> Iterator[BadTactic]:
    """Yields every suspect at once, and then only those that are wrong when cut out."""
    trial, observed = found.trial, found.observed
    fault = BadTactic(trial, "tactic", builds=found, observation=observed, rate=found.rate)
    fault = _naming(fault, found.suspects)
    yield fault
    if observed.outcome.failed:
        about = Circumstances(GoodModel(), lambda outer: None)
        if (first := next(find_refusals(trial, observed, about), None)) and first.cut:
            cured = builds.is_right(builds.with_cache(first.cut, found.good_cache).observe())
            yield replace(fault, nodes=first.nodes, cut=first.cut, proven=cured, refused=True)
        return

    trial.listener.step("cut out")
    guilty = {p: shown for p in found.suspects[:_MOST_CUTS] if (shown := _wrong_alone(found, p))}
    if not guilty:
        return
    trial.listener.step("prove")
    wrong = {n: w.actual for _, alone in guilty.values() for n, w in alone.symptom.wrong.items()}
    named = _naming(fault, tuple(guilty))
    proof = prove(trial, observed.symptom, named.nodes, wrong)
    if proof.standing is not Standing.INNOCENT:
        cut, alone = max(guilty.values(), key=lambda pair: _excess(pair[1]))
        proven = proof.standing is Standing.CAUSE and _excess(alone) >= CLEAR_EXCESS
        yield replace(named, proven=proven, cut=cut, alone=alone, proof=proof)


def _excess(observed: Observation) -> float:
    return max(wrong.comparison.excess for wrong in observed.symptom.wrong.values())


def _naming(fault: BadTactic, picks: tuple[Pick, ...]) -> BadTactic:
    nodes = frozenset(index for pick in picks for index in _nodes(fault.trial, pick))
    return replace(fault, nodes=nodes, tactics=picks)


def _nodes(trial: Trial, pick: Pick) -> set[int]:
    """The nodes of a layer, without those that only make its weights."""
    graph = trial.graph
    return {graph.index[n] for n in pick.layer.nodes if n in graph.index} - graph.derived


def _wrong_alone(found: Builds, pick: Pick) -> tuple[Trial, Observation] | None:
    """The same nodes and inputs, with only the cache changed: wrong with the tactic, else right."""

    def has_it(observed: Observation) -> bool:
        return any(layer.tactic == pick.layer.tactic for layer in observed.outcome.layers)

    nodes = _nodes(found.trial, pick) & found.trial.nodes
    if not nodes or (cut := found.trial.cut(nodes, found.trial.leaving(nodes))) is None:
        return None
    observed = cut.observe()
    if not observed.symptom or not has_it(observed):
        return None
    control = builds.with_cache(cut, found.good_cache).observe()
    return (cut, observed) if builds.is_right(control) and not has_it(control) else None
