"""Words for a model that differs from the framework that it was exported from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx

from bisect_trt.core.findings import Finding
from bisect_trt.diagnose.classify.export import ExportDiffers
from bisect_trt.diagnose.classify.first_difference import BakedIn, FirstDifference
from bisect_trt.diagnose.explain import describe, notes
from bisect_trt.diagnose.explain.describe import Words, listing
from bisect_trt.diagnose.explain.evidence import NEAR_NOISE, confirmed, engines_agree, lacking
from bisect_trt.diagnose.locate.framework import ValueMismatch
from bisect_trt.graph.source import module_of
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.recorded import MODULE, module_value
from bisect_trt.numerics.symptom import WrongTensor
from bisect_trt.report.text import counted

INNER_DIFFERS = "The framework's inner values differ from the reference's."
NOT_LOCATED = "The framework's inner values do not show where the difference begins."
NOTHING_MATCHES = (
    "None of the expected values matches a tensor of the model.",
    "Check that they are of this model and this input, and give its outputs too.",
)


def left_to_the_framework(output: str, node: onnx.NodeProto) -> tuple[str, str]:
    differs = f"The expected {output} differs, but a right export could give that"
    if node.op_type == "TopK":
        ties = f"{node.name} meets equal scores, which each framework orders in its own way"
        return f"{differs}: {ties}.", "Try an input with no equal scores, or leave that output out."
    return f"{differs}: {node.name} draws random numbers.", "Make the noise an input of the model."


def may_differ(at: ValueMismatch) -> tuple[str, str]:
    differs = f"{at.tensor} differs from {_value(at)}, which may be the value of another tensor."
    return differs, "Try another input, on which the outputs may show it."


def matched(sample: Sample, count: int, unmatched: Sequence[str]) -> str:
    said = f"The model gives {counted(count, 'value')} of the framework's in {sample.label}."
    if not unmatched:
        return said
    names = listing(key.removeprefix(MODULE) for key in unmatched)
    rest = counted(len(unmatched), "other matches", "others match")
    return f"{said} {rest} no tensor, as when a batch norm is folded, and showed nothing: {names}."


def _export(fault: ExportDiffers, finding: Finding) -> Finding:
    assert fault.observation is not None
    differing = fault.observation.symptom.wrong
    name, wrong = max(differing.items(), key=lambda item: item[1].comparison.wrong)
    who = "Both engines agree, and differ" if fault.engine_ran else "The reference differs"
    summary = f"{who} from the expected {listing(differing)}."
    step = "Check the input's preprocessing. To have the first wrong layer named, give inner "
    step += "values too, as `bisect_trt.record` saves them. "
    step += "If trtexec wrote the expected values, give them with --actual."
    if not fault.proven:
        summary += (
            f" {notes.off_by(name, wrong.comparison)}, which {notes.OWN_NOISE} could explain."
        )
        step = "Check the model before it was quantised or converted against the same values, "
        step += "or give a tolerance that you can accept."
    finding = describe.with_elements(
        finding, name, WrongTensor(wrong.actual, wrong.expected, wrong.comparison)
    )
    evidence = (engines_agree(fault),) if fault.proven else (engines_agree(fault), NEAR_NOISE)
    remarks = (*finding.remarks, *_samples(fault))
    return replace(finding, summary=summary, evidence=evidence, next_step=step, remarks=remarks)


def _first_difference(fault: FirstDifference, finding: Finding) -> Finding:
    at, found = fault.at, fault.wrong.comparison
    if fault.nodes:
        summary = f"The export first differs from the framework at {_value(at)}."
        if at.key == at.tensor and (module := module_of(fault.trial.graph.nodes[max(fault.nodes)])):
            summary = f"The export first differs from the framework in {module}, at {at.tensor}."
        alone = "given the framework's values before it, this part is still wrong"
    else:
        summary = f"The export lacks the step from {at.tensor} to {_value(at)}."
        alone = f"{at.tensor} is right, and the model passes it on unchanged"
    evidence = [confirmed("wrong_alone", alone)]
    if not fault.wrong_alone:
        within = "given the framework's values before it, this part is within rounding"
        evidence = [lacking("wrong_alone", within)]
    if not at.certain:
        by_name = f"only the module's path says that this value is that of {at.tensor}"
        evidence.append(lacking("right_after", by_name))
    elif at.key != at.tensor:
        cured = "with the framework's value in its place, later tensors agree"
        evidence.append(confirmed("right_after", cured))
    rows = describe.measurements({at.tensor: found})
    return replace(
        describe.with_elements(finding, at.tensor, fault.wrong),
        summary=summary,
        evidence=tuple(evidence),
        output_errors=(*rows, *(r for r in finding.output_errors if r.tensor != at.tensor)),
        remarks=(*finding.remarks, *_samples(fault), *_clues(fault)),
        next_step=_next_step(fault),
    )


def _value(at: ValueMismatch) -> str:
    if at.key == at.tensor:
        return at.tensor
    value = module_value(at.key)
    module = value.path if value.call == 1 else f"call {value.call} of {value.path}"
    if value.argument:
        return f"argument {value.argument} of {module}"
    return (
        f"item {value.item} of the result of {module}" if value.item else f"the result of {module}"
    )


def _samples(fault: ExportDiffers) -> Iterator[str]:
    differing = listing(sample.label for sample in fault.differing)
    if fault.agreeing:
        agreeing = listing(sample.label for sample in fault.agreeing)
        yield f"The outputs differ on {differing}, and agree on {agreeing}."
    elif len(fault.differing) > 1:
        yield f"The outputs differ on all {len(fault.differing)} samples."


def _clues(fault: FirstDifference) -> Iterator[str]:
    if fault.baked:
        yield _baked(fault.trial.graph.nodes[fault.baked.node].name, fault.baked)
    elif fault.dropped_inputs:
        lacks = f"The model has no input for {listing(fault.dropped_inputs)}, in which they differ"
        yield f"{lacks}. Tracing probably baked it in."


def _baked(node: str, baked: BakedIn) -> str:
    trait = baked.trait
    what = f"size {trait.axis} of" if trait.axis is not None else "the value of"
    equal = f"which is {what} {trait.input} in {baked.sample.label}"
    return f"{node} reads the constant {baked.value:g}, {equal}. Tracing probably baked it in."


def _next_step(fault: FirstDifference) -> str:
    graph = fault.trial.graph
    if fault.baked or fault.dropped_inputs:
        return "Keep that number a tensor, with no int() or .item() on it, and export again."
    if any(index in graph.random or _trains(fault, index) for index in fault.nodes):
        return "It was exported in training mode. Call .eval() on the model, and export again."
    if fault.agreeing:
        return "Look there for a branch or a number that depends on the input: tracing froze it."
    mode = "Check that the model was in eval mode for both the export and these values"
    return f"{mode}, with the same weights. Then check any custom export function there."


def _trains(fault: FirstDifference, index: int) -> bool:
    attributes = fault.trial.graph.nodes[index].attribute
    return any(attribute.name == "training_mode" and attribute.i for attribute in attributes)


WORDS: Words = {ExportDiffers: _export, FirstDifference: _first_difference}
