"""Step 6: classifies a culprit by experiment, and writes the finding."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bisect_trt.diagnose.classify import number_formats
from bisect_trt.diagnose.explain import describe, wording
from bisect_trt.diagnose.hunt import Culprit, triggers_of
from bisect_trt.diagnose.locate.good_model import GoodModel
from bisect_trt.diagnose.locate.hiding import hiding_marks
from bisect_trt.diagnose.locate.triggers import victim_of
from bisect_trt.diagnose.prove import Standing
from bisect_trt.diagnose.record import Fault, Record
from bisect_trt.diagnose.reproduce.data import what_is_special
from bisect_trt.findings import Element, Evidence, Finding, Fusion, Kind, Rate, ShapeResult
from bisect_trt.numerics.compare import CLEAR_EXCESS, Comparison
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial import repeats as flaky
from bisect_trt.trial.trial import Trial


@dataclass(frozen=True, eq=False)
class Circumstances:
    """What was learnt of the symptom before any node was suspected."""

    good: GoodModel = GoodModel()  # noqa: RUF009
    rate: Rate | None = None
    shapes: ShapeResult | None = None
    on_random: Trial | None = None  # The model on random data, if it is right there.
    tried_random: bool = False
    unsteady: bool = False  # Always wrong, but not always in the same way.
    look_inside: Callable[[Fault], Finding | None] = lambda fault: None


def record(culprit: Culprit, about: Circumstances, record: Record, doubt: bool = False) -> None:
    """Saves the finding at once, and amends it as each further experiment ends."""
    trial, cut = culprit.trial, culprit.cut
    finding = _first_draft(culprit, about, doubt)
    fault = Fault(
        finding,
        trial,
        cut.trial if cut else None,
        culprit.nodes,
        culprit.observation,
        culprit.locator.seen,
        wrong=cut.observation.symptom.wrong if cut else {},
        blamed=culprit.proof.wrong_values,
    )
    number = record.add(fault, "diverge")

    def amend(**fields: object) -> None:
        record.amend(number, **fields)
        record.amend(
            number, **wording.of_divergence(record.faults[number].finding, trial.context.engine)
        )

    record.step("explain")
    if cut is not None and (cause := number_formats.cause_of(cut, culprit.proof.widened)):
        kind = "nondeterministic" if about.rate else "precision"
        amend(kind=kind, cause=cause.name, message=cause.message)
    if cut is not None and not about.rate and not trial.context.engine.repeatable_builds:
        _, rate = flaky.repeat_builds(
            cut.trial, cut.observation, trial.context.options.rebuilds or 4
        )
        if rate:
            amend(kind="nondeterministic", rate=rate)

    proof = culprit.proof
    if proof.standing is Standing.CAUSE:
        victim = victim_of(
            trial, {*proof.affected, *culprit.symptom.wrong.keys() - proof.remaining.wrong.keys()}
        )
        triggers = triggers_of(trial, victim, proof.remaining, about.good)
        amend(triggered_by=tuple(triggers))
        hiders = (
            _hiders(culprit, about) if record.faults[number].finding.kind != "precision" else []
        )
        amend(hidden_by=tuple(hiders))
        amend(fusion=_fusion(culprit, about.good, victim if triggers else None, hiders))
    if inner := about.look_inside(record.faults[number]):
        amend(nodes=inner.nodes, remarks=(*finding.remarks, *inner.remarks))


def _first_draft(culprit: Culprit, about: Circumstances, doubt: bool) -> Finding:
    trial, cut, proof = culprit.trial, culprit.cut, culprit.proof
    graph, seen = trial.graph, culprit.locator.seen
    local: Mapping[str, Comparison] = (
        {culprit.target: seen[culprit.target]} if culprit.target in seen else {}
    )
    count = None
    elements: tuple[Element, ...] = ()
    if cut is not None:
        local = cut.observation.comparisons
        count, elements = describe.worst_elements(cut.observation.symptom.wrong[culprit.target])
    elif culprit.target in culprit.symptom.wrong:
        local = {culprit.target: culprit.symptom.wrong[culprit.target].comparison}

    inputs = [n for n in graph.read_by(culprit.nodes) if graph.producer.get(n) not in culprit.nodes]
    doubts = _doubts(culprit, doubt)
    kind: Kind = "operator" if cut is not None and len(culprit.nodes) == 1 else "fusion"
    finding = Finding(
        "nondeterministic" if about.rate else "shape" if about.shapes else kind,
        proven=cut is not None and not doubts and proof.standing is Standing.CAUSE,
        nodes=describe.node_infos(trial, culprit.nodes, cut.trial.nodes if cut else ()),
        first_bad_tensor=culprit.target,
        affected_outputs=proof.affected,
        input_errors=describe.measurements({name: seen[name] for name in inputs if name in seen}),
        output_errors=describe.measurements(local),
        wrong_elements=count,
        worst_elements=elements,
        path=describe.measurements(_path(culprit)),
        evidence=_evidence(culprit),
        rate=about.rate,
        shapes=about.shapes,
        only_on_given_input=about.on_random is not None if about.tried_random else None,
        remarks=(*_remarks(culprit, about, inputs), *doubts),
    )
    return dataclasses.replace(finding, **wording.of_divergence(finding, trial.context.engine))


def _doubts(culprit: Culprit, seen_through_mark: bool) -> list[str]:
    """Each keeps the finding from being proven."""
    doubts = []
    if (cut := culprit.cut) is not None:
        if max(found.excess for found in cut.observation.comparisons.values()) < CLEAR_EXCESS:
            doubts.append("The error is too close to rounding noise to call proven.")
        if not cut.minimal:
            doubts.append("A smaller cut gave no answer, so some of these nodes may be bystanders.")
    if seen_through_mark:
        doubts.append("Another fault covers this one, so it was seen only through a mark of ours.")
    return doubts


def _remarks(culprit: Culprit, about: Circumstances, inputs: list[str]) -> list[str]:
    remarks = [about.good.remark]
    if about.on_random is not None:
        remarks.append(what_is_special(culprit.trial, about.on_random, inputs))
    if about.unsteady:
        remarks.append("The wrong values differ from run to run, as when stale memory is read.")
    return [*filter(None, remarks), *_shared_buffers(culprit)]


def _shared_buffers(culprit: Culprit) -> list[str]:
    """Layers that look separate can still be merged, by writing into one tensor."""
    names = {culprit.trial.graph.nodes[index].name for index in culprit.nodes}
    writers: dict[str, list[str]] = {}
    for layer in culprit.observation.outcome.layers:
        for output in layer.outputs if names.intersection(layer.nodes) else ():
            writers.setdefault(output, []).append(layer.nodes[0])
    shared = (describe.listing(nodes) for nodes in writers.values() if len(set(nodes)) > 1)
    return [f"The layers of {nodes} write into one buffer." for nodes in shared]


def _path(culprit: Culprit) -> dict[str, Comparison]:
    """The error on its way to an output: as marks saw it, or else as the reference carries it."""
    trial, seen = culprit.trial, culprit.locator.seen
    if not culprit.proof.affected:
        return {}
    output = victim_of(trial, culprit.proof.affected)
    values = culprit.proof.wrong_values
    names = describe.path_to(trial, list(values), output)
    carried = trial.replay(values, [name for name in names if name not in seen]).tensors
    # Their own envelopes would cost more than the whole proof, so their noise is left unknown.
    noise = culprit.symptom.wrong[output].comparison.noise
    errors = {
        name: dataclasses.replace(
            trial.expected.between(name, right, carried[name], noise), noise=math.nan
        )
        for name, right in trial.expected.values(n for n in names if n in carried).items()
    }
    errors = {**errors, **seen, output: culprit.symptom.wrong[output].comparison}
    return {name: errors[name] for name in names if name in errors}


def _evidence(culprit: Culprit) -> tuple[Evidence, ...]:
    proof, cut = culprit.proof, culprit.cut
    tested = proof.cured is not None
    how = "held in FP32" if proof.widened else "with right values there"
    result = "that error leaves the outputs" if proof.remaining else "the outputs agree"
    evidence = [
        Evidence(
            "cut_fails",
            cut is not None,
            "cut out and given right inputs, it is wrong"
            if cut
            else "no cut shows it: it needs the whole model",
        ),
        Evidence(
            "right_values_cure",
            tested,
            f"{how}, {result}" if tested else "no build with right values there runs",
        ),
        Evidence(
            "wrong_values_reproduce",
            True,
            "its wrong values, given to the reference, "
            + ("bring the same error back" if proof.same_values else "make the same outputs wrong"),
        ),
    ]
    if proof.survives_right_inputs:
        evidence.append(
            Evidence("survives_right_inputs", True, "right values just before it cure nothing")
        )
    if proof.survives_right_inputs is False:
        evidence.append(Evidence("survives_right_inputs", False, "right values before it cure too"))
    if cut is not None and cut.each_right_alone:
        evidence.append(Evidence("each_right_alone", True, "each node is right alone"))
    return tuple(evidence)


def _hiders(culprit: Culprit, about: Circumstances) -> list[str]:
    trial, remaining = culprit.trial, culprit.proof.remaining

    def cures(marks: list[str]) -> bool:
        match = trial.observe(marks).match(remaining)
        return match is Match.GONE or (match is Match.SAME and bool(remaining))

    known = [*culprit.locator.hiding_sets, about.good.taps]
    return hiding_marks(trial, culprit.nodes, cures, known)


def _fusion(
    culprit: Culprit, good: GoodModel, victim: str | None, hiders: list[str]
) -> tuple[Fusion, ...]:
    """The user's engine, beside one that is right. Both were built already."""
    trial = culprit.trial
    names = {trial.graph.nodes[index].name for index in culprit.nodes}
    layers = culprit.observation.outcome.layers
    wrong = describe.fusion_around("your engine (wrong)", layers, names)
    built = trial.nodes
    if good.layers:
        title, right, built = "the --good model", good.layers, built - good.own_nodes
    elif victim is not None:
        title, right = f"only {victim}", trial.attempt(outputs=(victim,)).layers
        built = frozenset(trial.graph.ancestors([victim], trial.given))
    elif hiders:
        title, right = f"with {describe.listing(hiders)} marked", trial.attempt(hiders).layers
    else:
        return wrong
    fused = {name for group in wrong for layer in group.layers for name in layer}
    lacking = sorted(describe.neighbourhood(trial, culprit.nodes) - built)
    without = tuple(trial.graph.nodes[index].name for index in lacking)
    others = describe.fusion_around(f"{title} (right)", right, names | fused)
    return (*wrong, *(dataclasses.replace(other, without=without) for other in others))
