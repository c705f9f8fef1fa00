"""The findings about the model itself: an invalid node, its export, or how its file is saved."""

from __future__ import annotations

from dataclasses import replace

import onnx

from bisect_trt.core.findings import FileChange, Finding
from bisect_trt.diagnose.classify.invalid_node import InvalidNode
from bisect_trt.diagnose.classify.saved_file import FileFault, stale_in
from bisect_trt.diagnose.explain import describe
from bisect_trt.diagnose.explain.describe import Words, listing
from bisect_trt.diagnose.explain.evidence import confirmed, lacking
from bisect_trt.diagnose.explain.sizes import show_feeds
from bisect_trt.graph.saved import CONVERTED_OPSET
from bisect_trt.graph.types import dimensions, numpy_type
from bisect_trt.inputs.conform import show_shape

# For each kind of change: what is to blame, and what the change does.
_CHANGES = {
    "stale annotations": (
        "{count} stale annotation{s}",
        "remove the stale annotation{s} of {names}",
    ),
    "annotations": ("the annotation{s} of {names}", "remove the annotation{s} of {names}"),
    "IR version": ("its IR version, {names}", "change its IR version"),
    "opset": ("its opset, {names}", f"convert it to opset {CONVERTED_OPSET}"),
    "functions": ("its local function{s} {names}", "inline its local functions"),
    "node names": ("the repeated node name{s} {names}", "give each node a name of its own"),
    "external weights": (
        "the weight{s} {names} being external data",
        "store {names} inside the model",
    ),
    "other": ("", "save the model again"),
}


def culprit_of(change: FileChange) -> str:
    blamed, _ = _CHANGES[change.kind]
    return _filled_in(blamed, change)


def remedy_of(change: FileChange) -> str:
    _, remedy = _CHANGES[change.kind]
    return _filled_in(remedy, change)


def _filled_in(template: str, change: FileChange) -> str:
    count, s = (len(change.names), "s") if len(change.names) > 1 else ("a", "")
    return template.format(names=listing(change.names), count=count, s=s)


def _file(fault: FileFault, finding: Finding) -> Finding:
    assert fault.observation is not None
    outcome, title, cure = fault.observation.outcome, fault.trial.engine.title, fault.cured_by
    effect = f"cannot {outcome.stage} the file" if outcome.failed else "gets the file wrong"
    summary = f"{title} {effect} as it is saved, but not after it is loaded and saved again"
    evidence = [confirmed("file_shows_it", "the file was built exactly as it is saved")]
    finding = replace(finding, cause=outcome.status.value if outcome.failed else "")
    if cure:
        summary = f"{title} {effect} because of {listing(map(culprit_of, cure))}"
        made = listing(map(remedy_of, cure))
        evidence.append(confirmed("change_cures", f"the fault goes if we only {made}"))
    else:
        unknown = "what in the file matters is unknown: none of our changes alone cures it"
        evidence.append(lacking("change_cures", unknown))
    for stale in (change.names for change in cure if change.kind == "stale annotations"):
        every = stale_in(fault.trial)
        summary += ": {} is said to be {}, and is {}".format(stale[0], *map(_type, every[stale[0]]))
        others = listing(name for name in every if name not in stale)
        finding = replace(finding, first_bad_tensor=stale[0], cause="stale annotation")
        if others:
            finding = replace(finding, remarks=(f"Stale as well: {others}.",))
    return replace(
        finding,
        summary=f"{summary}.",
        message=outcome.message.strip().partition("\n")[0][: describe.LONGEST_MESSAGE],
        evidence=tuple(evidence),
        next_step="`bisect-trt fix` saves the model again without that, and checks it.",
        cured_by=cure or (FileChange("other"),),
    )


def _invalid_node(fault: InvalidNode, finding: Finding) -> Finding:
    name, trial = finding.nodes[0].name, fault.trial
    shapes = show_feeds(trial.graph.inputs, trial.experiment.feeds)
    both = confirmed("reference_fails", "ONNX Runtime and ONNX's evaluator both refuse it")
    summary = f"The model is at fault: {name} cannot run at {shapes} in any engine."
    step = "If a size is fixed inside the model, export it again with dynamic axes. "
    step += "Otherwise check the input's shape and values."
    return replace(finding, summary=summary, message=fault.reason, evidence=(both,), next_step=step)


def _type(value_type: onnx.TypeProto) -> str:
    element = value_type.tensor_type.elem_type
    return f"{numpy_type(element) if element else ''} {show_shape(dimensions(value_type))}".strip()


WORDS: Words = {FileFault: _file, InvalidNode: _invalid_node}
