"""Steps 2 to 4 for one fault: follows leads until one is proven to cause the symptom."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable

from bisect_trt.diagnose.classify.wrong_alone import wrong_alone
from bisect_trt.diagnose.classify.wrong_values import WrongValues
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.fault import Circumstances, Fault
from bisect_trt.diagnose.locate.hiding import likely_hiders
from bisect_trt.diagnose.locate.lead import Lead
from bisect_trt.diagnose.locate.locator import Locator
from bisect_trt.diagnose.locate.sources import SOURCES, Clues
from bisect_trt.diagnose.prove import Proof, Standing, lost_in_rounding, prove
from bisect_trt.diagnose.reduce.alike import nodes_of
from bisect_trt.diagnose.reduce.isolate import Cut, isolate
from bisect_trt.diagnose.reduce.places import Pattern
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.trial import Observation, Trial

_MOST_LEADS = 16


def find_cause(
    trial: Trial,
    observed: Observation,
    symptom: Symptom,
    about: Circumstances,
    first: Iterable[Lead],
    unproven: dict[frozenset[int], Fault | str],
) -> WrongValues | None:
    """Nodes that are wrong but not shown to be the cause go into `unproven`."""
    listener, locator = trial.listener, Locator(trial, symptom)
    listener.step("locate")  # 2. Locate.
    clues = Clues(trial, symptom, about.good, locator)
    leads = itertools.chain(first, *(source(clues) for source in SOURCES))
    innocent: set[int] = set()
    for lead in itertools.islice(leads, _MOST_LEADS):
        listener.step("cut out")  # 3. Reduce.
        if cut := isolate(trial, lead, observed.outcome.layers, clues.triggers, innocent):
            nodes, keep, wrong, target = cut.part.nodes, cut.part.keep, cut.values, cut.target
        elif lead.final and lead.target is not None:
            nodes, keep, target = lead.nodes - trial.graph.derived or lead.nodes, (), lead.target
            wrong = {target: {**observed.tensors, **locator.wrong_values}[target]}
        else:
            listener.step("locate")
            continue

        listener.step("prove")  # 4. Prove.
        hiders = () if locator.hiding_sets else likely_hiders(trial, nodes)
        proof = prove(trial, symptom, nodes, wrong, keep, lead.cleared, hiders)
        if cut is None and proof.survives_right_inputs is False:
            # Any splice cures a fault that needs the whole model, so that refutes nothing.
            proof = dataclasses.replace(proof, standing=Standing.UNTESTED)
        if proof.standing is Standing.INNOCENT and cut is not None:
            proof = _second_opinion(proof, cut, about)
        if proof.standing is not Standing.INNOCENT:
            fault = WrongValues.of(observed, proof, cut, target, about)
            return dataclasses.replace(
                fault, marked=locator.marked, hiding_sets=locator.hiding_sets
            )
        if cut is not None:
            innocent |= nodes
            unproven[nodes] = fault_or_warning(proof, cut, notes.acquitted(target))
        locator.refute(cut.observation.symptom.wrong if cut else wrong)
        listener.step("locate")
    return None


def _second_opinion(acquittal: Proof, cut: Cut, about: Circumstances) -> Proof:
    """For nodes that are wrong when cut out, and that the proof has acquitted."""
    if acquittal.cured is not None and acquittal.remaining and cut.runs_differ:
        # A larger fault drowns this race. It is put right, or every mark below it would be wrong.
        return dataclasses.replace(acquittal, standing=Standing.MASKED)
    return _prove_with_similar_places(acquittal, cut, about) or acquittal


def _prove_with_similar_places(alone: Proof, cut: Cut, about: Circumstances) -> Proof | None:
    """One place of many may be too little to change a label, where all of them together do."""
    trial, symptom = alone.trial, alone.symptom
    if all(wrong.distinctive for wrong in symptom.wrong.values()):
        return None
    pattern = Pattern.around(trial, cut, (), is_race=bool(about.rate))
    if not pattern.places[1:] or not pattern.is_wrong_in_first_place(trial):
        return None
    values = {name: value for each in pattern.cuts.values() for name, value in each.values.items()}
    together = prove(trial, symptom, nodes_of(pattern.places), values)
    if together.standing is not Standing.CAUSE:
        return None
    return dataclasses.replace(together, nodes=alone.nodes)


def fault_or_warning(proof: Proof, cut: Cut | None, acquittal: str) -> Fault | str:
    """What to report of nodes that are wrong, but that the proof does not tie to the outputs.

    Mostly that is the warning `acquittal`. But a proof cannot clear an error that is close to
    rounding, and may clear a race by a lucky run, so those are reported as faults.
    """
    if cut and (cut.rate or cut.runs_differ or lost_in_rounding(proof)):
        return wrong_alone(proof.trial, cut)
    return acquittal
