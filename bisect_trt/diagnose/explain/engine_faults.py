"""The findings in which the engine is at fault: wrong values, a race, or a refusal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from bisect_trt.core.experiment import Layer, Status
from bisect_trt.core.findings import Evidence, Finding, Fusion
from bisect_trt.diagnose.classify.race import Race
from bisect_trt.diagnose.classify.unsupported import Unsupported
from bisect_trt.diagnose.classify.wrong_alone import WrongAlone
from bisect_trt.diagnose.classify.wrong_values import WrongValues
from bisect_trt.diagnose.explain import describe
from bisect_trt.diagnose.explain.bodies import in_several_bodies
from bisect_trt.diagnose.explain.describe import Words, listing, measurements
from bisect_trt.diagnose.explain.evidence import NEAR_NOISE, confirmed, lacking
from bisect_trt.diagnose.explain.inputs import what_is_special
from bisect_trt.diagnose.explain.tactics import GOOD_CACHE
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.prove import Proof, Standing
from bisect_trt.diagnose.reduce.alike import Place, support_of
from bisect_trt.numerics.symptom import buried_reason
from bisect_trt.report.text import counted, named

_CUT_FAILS = confirmed("cut_fails", "built alone and given right inputs, it is wrong")
_NO_CUT = lacking("cut_fails", "it needs the whole model: no smaller part shows it")
_GROUP = "a group of"  # How a pattern begins that has too many operators to spell out.
_MOST_SPELT_OUT = 4
_IN_MODEL = {
    "parser_names_it": "the parser names it inside the model too",
    "right_values_cure": "without it, the rest of the model loses that error",
    "fails_in_place": "it fails among its neighbours too",
}


def _wrong_values(fault: WrongValues, finding: Finding) -> Finding:
    trial, cut, target, about = fault.trial, fault.isolated, fault.target, fault.about
    graph, own = trial.graph, fault.proof.nodes
    inputs = [name for name in graph.read_by(own) if graph.producer.get(name) not in own]
    compared = {**fault.marked, **{n: w.comparison for n, w in fault.proof.symptom.wrong.items()}}
    local = {target: compared[target]} if target in compared else {}
    support = support_of(fault.places) or (cut.trial.nodes if cut else ())
    nodes = describe.node_infos(fault.whole or trial, fault.nodes, support)
    worst = cut.observation.symptom.wrong[target] if cut else None
    finding = describe.with_elements(finding, target, worst)
    finding = replace(
        finding,
        nodes=finding.nodes if fault.inner else nodes,
        affected_outputs=fault.proof.affected,
        input_errors=measurements({n: fault.marked[n] for n in inputs if n in fault.marked}),
        output_errors=measurements(cut.observation.comparisons if cut else local),
        path=measurements(fault.path),
        evidence=tuple(_evidence(fault)),
        fusion=_fusion(fault),
        only_on_given_input=about.on_random is not None if about.tried_random else None,
        remarks=(*_remarks(fault, inputs), *finding.remarks),
        places=_names_by_place(fault, fault.places),
    )
    if why := fault.left_open:
        subject = _subject(finding)
        undefined = lacking("result_is_defined", f"it {why.value}, so engines may differ")
        return replace(
            finding,
            summary=f"On this input {subject} {why.value}, and ONNX leaves that result open.",
            evidence=(*finding.evidence, undefined),
            next_step="Change the input or the model so that this does not happen.",
        )
    summary = _in_many_places(fault, finding) if fault.places else _in_one_place(fault, finding)
    if fault.tactics:
        tactics = dict.fromkeys(pick.layer.tactic for pick in fault.tactics)
        summary += f", by the {named('tactic', tactics)}"
    return _concluded(fault, finding, summary)


def _in_many_places(fault: WrongValues, finding: Finding) -> str:
    pattern, where = _pattern(fault, fault.places)
    if fault.kind == "precision":
        return f"{finding.message}. In all, {pattern} is wrong {where}"
    if pattern.startswith(_GROUP):
        pattern = pattern[0].upper() + pattern[1:]
    said = f"{pattern} is wrong on {fault.trial.engine.title} {where}"
    if rate := fault.rate:
        said += f", in {rate.wrong} of {counted(rate.trials, rate.varies)}"
    return said


def _in_one_place(fault: WrongValues, finding: Finding) -> str:
    subject, title = _subject(finding), fault.trial.engine.title
    several = sum(not node.supporting for node in finding.nodes) > 1
    wrong = f"{subject} {'are' if several else 'is'} wrong"
    if rate := fault.rate:
        return f"{wrong} in {rate.wrong} of {counted(rate.trials, rate.varies)} on {title}"
    if fault.kind == "tactic":
        return f"{wrong} on {title} with your timing cache"
    if fault.kind == "precision":
        return finding.message
    if fault.isolated is None:
        return f"On {title} the error first shows at {subject}, but only in the whole model"
    return f"{wrong} together on {title}" if several else f"{wrong} on {title}"


def _wrong_alone(fault: WrongAlone, finding: Finding) -> Finding:
    cut, title = fault.isolated, fault.trial.engine.title
    wrong = cut.observation.symptom.wrong[cut.target]
    unseen = "on this input, its effect on your outputs cannot be told from rounding"
    finding = replace(
        describe.with_elements(finding, cut.target, wrong),
        nodes=describe.node_infos(fault.trial, fault.nodes, cut.trial.nodes),
        output_errors=measurements(cut.observation.comparisons),
        evidence=(_CUT_FAILS, lacking("shows_at_outputs", unseen)),
    )
    verb = "are" if len(fault.nodes) > 1 else "is"
    said = f"Built alone, {_subject(finding)} {verb} wrong on {title}"
    if rate := fault.rate:
        said += f", in {rate.wrong} of {counted(rate.trials, rate.varies)}"
    step = "Try more inputs, or make that tensor an output, to see whether it matters to you."
    summary = f"{said}. Your outputs do not show it on this input."
    return replace(finding, summary=summary, next_step=step)


def _race(fault: Race, finding: Finding) -> Finding:
    apart = f", by {fault.marked[fault.target].error:.2g}" if fault.target in fault.marked else ""
    same = f"what goes in is the same in every run, and what comes out differs{apart}"
    hidden = "Extra outputs among these nodes hide the fault, so some may be healthy."
    finding = replace(
        finding, first_bad_tensor=fault.target, remarks=(hidden,) if fault.hidden_inside else ()
    )
    uncut = lacking("cut_fails", "the search ended before any part was shown to cause it")
    evidence = (
        confirmed("runs_part_here", same),
        _NO_CUT if fault.needs_whole_model else uncut,
    )
    finding = replace(finding, evidence=evidence, fusion=_your_engine(fault, fault.nodes))
    differ = f"the results differ from run to run, first at {_subject(finding)}"
    return _concluded(fault, finding, f"On {fault.trial.engine.title} {differ}")


def _unsupported(fault: Unsupported, finding: Finding) -> Finding:
    outcome, title, reasons = fault.outcome, fault.trial.engine.title, fault.reasons
    infos = describe.node_infos(
        fault.trial, fault.nodes, () if reasons else support_of(fault.places)
    )
    nodes = tuple(replace(node, reason=reasons.get(node.name, "")) for node in infos)
    said = next(iter(reasons.values()), outcome.message)
    opening = said.strip().partition("\n")[0].strip()
    evidence = [confirmed("cut_fails", "built alone, it fails with the same error")]
    if not fault.in_model:
        unshown = "the rest of the model was not seen to lose that error without it"
        evidence.append(lacking("right_values_cure", unshown))
    else:
        evidence.append(confirmed(fault.in_model, _IN_MODEL[fault.in_model]))
    if fault.in_model and not fault.proven:
        ours = (
            "it failed only on values that we fed in place of other nodes, which may be the cause"
        )
        evidence.append(lacking("fails_on_own_inputs", ours))
    finding = replace(
        finding,
        nodes=finding.nodes if fault.inner else nodes,
        cause=outcome.status.value,
        message=f"{opening} {buried_reason(said)}".strip()[: describe.LONGEST_MESSAGE],
        evidence=tuple(evidence),
        remarks=(*_good_remark(fault), *finding.remarks),
        places=_names_by_place(fault, fault.places),
    )
    subject = (
        " ".join(_pattern(fault, fault.places)) if len(fault.places) > 1 else _subject(finding)
    )
    if fault.inner_elsewhere:
        finding, subject = in_several_bodies(fault, finding)
    if verb := {Status.CRASH: "crashes", Status.TIMEOUT: "hangs"}.get(outcome.status):
        return _concluded(
            fault, finding, f"{title} {verb} on {subject} at the {outcome.stage} stage"
        )
    return _concluded(fault, finding, f"{title} cannot {outcome.stage} {subject}")


def _concluded(fault: Fault, finding: Finding, summary: str) -> Finding:
    step = "Write that part with other operators."
    if fault.kind == "nondeterministic":
        step = ""  # The operators are right, and no other form of them is known to help.
    if fault.hiders:
        step = f"Add {listing(fault.hiders)} to the model's outputs to avoid it."
    elif fault.triggers:
        step = f"Drop the {named('output', fault.triggers)} to avoid it."
    elif fault.shapes:
        step = "Build for the shapes that are right."
    if fault.kind == "tactic":
        step = GOOD_CACHE
    if fault.kind == "precision":
        step = "`bisect-trt fix` keeps that part in FP32. Or scale its values so that they fit."
    if fault.triggers:
        summary += f", when the model also outputs {listing(fault.triggers)}"
    return replace(finding, summary=f"{summary}.", next_step=step)


def _subject(finding: Finding) -> str:
    nodes = [node for node in finding.nodes if not node.supporting]
    names = [node.name for node in nodes]
    subject = listing(names)
    if len(names) > _MOST_SPELT_OUT:
        subject = f"{len(names)} nodes from {names[0]} to {names[-1]}"
    return f"{subject} inside {nodes[0].inside[-1]}" if nodes and nodes[0].inside else subject


def _names_by_place(fault: Fault, places: Sequence[Place]) -> tuple[tuple[str, ...], ...]:
    names = tuple(tuple(fault.trial.names(place.order)) for place in places)
    return names if len(names) > 1 else ()


def _pattern(fault: Fault, places: Sequence[Place]) -> tuple[str, str]:
    """The operators of a fault that has several places, and how many these are and where."""
    nodes = fault.trial.graph.nodes
    operators = [nodes[index].op_type for index in places[0].order]
    pattern = " + ".join(operators)
    if len(operators) > _MOST_SPELT_OUT:
        pattern = f"{_GROUP} {len(operators)} nodes ({operators[0]} first, {operators[-1]} last)"
    names = [nodes[index].name for index in sorted(min(place.order) for place in places)]
    where = f"at {listing(names)}"
    if len(names) > _MOST_SPELT_OUT:
        where = f"from {names[0]} to {names[-1]}"
    return pattern, f"in {counted(len(places), 'place')}, {where}"


def _evidence(fault: WrongValues) -> Iterator[Evidence]:
    proof, cut = fault.proof, fault.isolated
    yield _CUT_FAILS if cut else _NO_CUT
    yield from _tied_to_outputs(proof)
    if cut and cut.each_right_alone and fault.kind != "tactic":
        yield confirmed("each_right_alone", "each node is right alone")
    if fault.near_noise:
        yield NEAR_NOISE
    if cut and not cut.minimal:
        spare = "a smaller group could not be judged, so some of these nodes may be healthy"
        yield lacking("cut_is_minimal", spare)
    if fault.through_mark:
        covered = "another fault covers this one, so it was seen only at an output that we added"
        yield lacking("shows_unmarked", covered)


def _tied_to_outputs(proof: Proof) -> Iterator[Evidence]:
    """Whether these nodes, and none before them, are what makes the outputs wrong."""
    if proof.cured:
        how = "with it in FP32" if proof.widened else "with its result corrected"
        result = "its error is gone, and others remain" if proof.remaining else "the outputs agree"
        yield confirmed("right_values_cure", f"{how}, {result}")
    else:
        yield lacking("right_values_cure", "with its result corrected, no build runs")
    back = "bring the same error back" if proof.same_values else "make the same outputs wrong"
    yield confirmed("wrong_values_reproduce", f"its wrong values, given to the reference, {back}")

    check, corrected = "survives_right_inputs", "with only its inputs corrected"
    if proof.survives_right_inputs:
        yield confirmed(check, f"{corrected}, the outputs stay wrong, so the cause is here")
    elif proof.survives_right_inputs is not None:
        yield lacking(check, f"{corrected}, the outputs agree too, so the cause may lie earlier")
    elif proof.cured and proof.standing is not Standing.CAUSE:
        yield lacking(check, f"{corrected}, no build runs, so the cause may lie earlier")


def _good_remark(fault: WrongValues | Unsupported) -> Iterator[str]:
    if curing := fault.about.good.curing_outputs:
        yield f"The --good model is right only because it also outputs {listing(curing)}."


def _remarks(fault: WrongValues, inputs: list[str]) -> Iterator[str]:
    yield from _good_remark(fault)
    if fault.about.on_random is not None:
        yield what_is_special(fault.trial, fault.about.on_random, tuple(inputs))
    if fault.about.unsteady:
        yield "The wrong values differ from run to run, as when stale memory is read."
    # Layers that look separate can still be merged, by writing into one tensor.
    names = set(fault.trial.names(fault.proof.nodes))
    writers: dict[str, list[str]] = {}
    for layer in _layers(fault):
        if names.intersection(layer.nodes):
            for output in layer.outputs:
                writers.setdefault(output, []).append(layer.nodes[0])
    for nodes in writers.values():
        if len(set(nodes)) > 1:
            yield f"The layers of {listing(nodes)} write into one buffer."


def _layers(fault: Fault) -> Sequence[Layer]:
    return fault.observation.outcome.layers if fault.observation else ()


def _your_engine(fault: Fault, nodes: frozenset[int]) -> tuple[Fusion, ...]:
    return describe.fusion_around("your engine (wrong)", _layers(fault), fault.trial.names(nodes))


def _fusion(fault: WrongValues) -> tuple[Fusion, ...]:
    """How the user's engine fuses these nodes, and how an engine that is right does."""
    if fault.right_layers is None:
        return ()
    trial, own, good = fault.trial, fault.proof.nodes, fault.about.good
    title, built = f"also outputting {listing(fault.hiders)}", set(trial.nodes)
    if good.layers:
        title, built = "the --good model", built - good.own_nodes
    elif fault.triggers:
        title, built = (
            f"giving only {fault.victim}",
            trial.graph.ancestors([fault.victim], trial.given),
        )
    wrong = _your_engine(fault, own)
    names = {*trial.names(own), *(n for group in wrong for layer in group.layers for n in layer)}
    without = tuple(trial.names(describe.neighbourhood(trial, own) - built))
    right = describe.fusion_around(f"{title} (right)", fault.right_layers, names)
    return (*wrong, *(replace(other, without=without) for other in right))


WORDS: Words = {
    WrongValues: _wrong_values,
    WrongAlone: _wrong_alone,
    Race: _race,
    Unsupported: _unsupported,
}
