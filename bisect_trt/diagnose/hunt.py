"""Steps 2 to 5 for one fault: follows leads until one is proven to cause the symptom."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from bisect_trt.diagnose.locate.good_model import GoodModel
from bisect_trt.diagnose.locate.hiding import prefetch_hiding
from bisect_trt.diagnose.locate.locator import Lead, Locator
from bisect_trt.diagnose.locate.triggers import heads_of, triggering_outputs, victim_of
from bisect_trt.diagnose.prove import Proof, Standing, prove
from bisect_trt.diagnose.reduce.isolate import Cut, isolate
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.trial.trial import Observation, Trial

_MOST_LEADS = 12
_MOST_DIFFERING_NODES = 24


@dataclass(frozen=True, eq=False)
class Culprit:
    trial: Trial
    observation: Observation
    symptom: Symptom
    nodes: frozenset[int]
    cut: Cut | None  # None if the fault does not survive being cut out.
    proof: Proof
    locator: Locator
    target: str


def hunt(
    trial: Trial,
    observation: Observation,
    symptom: Symptom,
    good: GoodModel,
    first: Iterable[Lead] = (),
) -> Culprit | None:
    graph, listener = trial.graph, trial.context.listener
    listener.step("locate")
    triggers = triggers_of(trial, victim_of(trial, symptom.wrong), Symptom({}), good)
    locator = Locator(trial, symptom)
    innocent: set[int] = set()
    leads = itertools.chain(first, _from_difference(trial, good, triggers), locator.leads())
    for lead in itertools.islice(leads, _MOST_LEADS):
        listener.step("cut out")
        cut = isolate(trial, lead, observation.outcome.layers, triggers, innocent)
        if cut is not None:
            nodes, keep, wrong, target = cut.part.nodes, cut.part.keep, cut.values, cut.target
        elif lead.final and lead.target is not None:
            nodes, keep, target = lead.nodes - graph.derived or lead.nodes, (), lead.target
            wrong = {target: {**observation.tensors, **locator.wrong_values}[target]}
        else:
            listener.step("locate")
            continue

        listener.step("prove")
        if not locator.hiding_sets:
            prefetch_hiding(trial, nodes)
        proof = prove(trial, symptom, nodes, wrong, keep)
        if cut is None and proof.survives_right_inputs is False:
            # Any splice cures a fault that needs the whole model, so that refutes nothing.
            proof = dataclasses.replace(proof, standing=Standing.UNTESTED)
        if proof.standing is not Standing.INNOCENT:
            return Culprit(trial, observation, symptom, nodes, cut, proof, locator, target)
        if cut is not None:
            innocent |= nodes
            listener.warn(
                f"{target} can be wrong when it is looked at, but that is not what makes your "
                "outputs wrong, so it was set aside."
            )
        locator.refute(cut.observation.symptom.wrong if cut else wrong)
        listener.step("locate")
    return None


def triggers_of(trial: Trial, victim: str, remaining: Symptom, good: GoodModel) -> list[str]:
    """`remaining` is what other faults leave in the outputs once this one is gone."""

    def shows(outputs: tuple[str, ...]) -> bool | None:
        observation = trial.observe(outputs=outputs)
        if observation.outcome.failed:
            return None
        others_only = observation.each(remaining).get(victim) is Match.SAME
        return victim in observation.symptom.wrong and not others_only

    return triggering_outputs(trial, victim, shows, good.extra_outputs)


def _from_difference(trial: Trial, good: GoodModel, triggers: list[str]) -> Iterator[Lead]:
    """A triggering output, or a good sibling, points at where the two engines part."""
    graph = trial.graph
    heads = heads_of(trial, triggers)
    if not triggers and not good.extra_outputs:
        heads = set(good.own_nodes & trial.nodes)
    taps = [*good.taps, *triggers, *graph.read_by(heads)]
    nodes = heads | {graph.producer[name] for name in taps if name in graph.producer}
    nodes.update(reader for name in good.taps for reader in graph.consumers.get(name, ()))
    nodes = (nodes & trial.nodes) - graph.derived
    if 0 < len(nodes) <= _MOST_DIFFERING_NODES:
        yield Lead(frozenset(nodes), growth=int(bool(good.taps)))
