"""Makes the finding of a fault: what all kinds share, and then the words for its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from bisect_trt.diagnose.explain import (
    actual,
    causes,
    conversion,
    describe,
    export,
    precision,
    quantisation,
    saved_file,
    tactics,
    wording,
)
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.sizes import name_of, show_sizes, sizes
from bisect_trt.diagnose.fault import Fault, ShapeDependence
from bisect_trt.experiment import Shape
from bisect_trt.findings import Finding, ShapeResult, Tactic

_WORDS = {
    **wording.WORDS,
    **precision.WORDS,
    **saved_file.WORDS,
    **export.WORDS,
    **actual.WORDS,
    **tactics.WORDS,
    **quantisation.WORDS,
    **conversion.WORDS,
}


def finding_of(fault: Fault) -> Finding:
    trial, seen = fault.trial, fault.observation
    finding = Finding(
        fault.kind,
        fault.proven,
        describe.node_infos(trial, fault.nodes),
        hidden_by=fault.hiders,
        triggered_by=fault.triggers,
        cause=fault.cause.name if fault.cause else "",
        message=causes.message(trial, fault.cause) if fault.cause else "",
        affected_outputs=tuple(seen.symptom.wrong) if seen else (),
        output_errors=describe.measurements(seen.comparisons) if seen else (),
        rate=fault.rate,
        shapes=shape_result(fault.shapes) if fault.shapes else None,
        versions=fault.versions,
        picture=fault.picture,
        cured_by=fault.cured_by,
        tactics=tuple(
            Tactic(p.layer.name, p.layer.nodes, p.layer.tactic, p.instead) for p in fault.tactics
        ),
    )
    if fault.inner:
        outer = trial.graph.nodes[min(fault.nodes)].name
        inner = fault.inner
        found = (
            finding_of(inner).nodes
            if inner.proven
            else describe.node_infos(inner.trial, inner.nodes)
        )
        nodes = (replace(n, inside=(outer, *n.inside)) for n in found)
        remark = f"The proof is for {outer}. " + (
            "These nodes are proven in its body alone."
            if inner.proven
            else "This node alone in an If fails alike, though its branch builds outside one."
        )
        finding = replace(finding, nodes=tuple(nodes), remarks=(remark,))
    finding = _WORDS[type(fault)](fault, finding)
    failed = describe.not_right(finding.output_errors, finding.affected_outputs)
    finding = finding if fault.cut else replace(finding, output_errors=failed)
    first = [f"Seen in the changed model: {fault.uncovered_by}."] * bool(fault.uncovered_by)
    if fault.cured_by and fault.nodes:
        needs = listing(map(saved_file.culprit_of, fault.cured_by))
        first.append(f"It needs {needs}, right as that is.")
    next_step = _other_version(fault) or fault.advice or finding.next_step
    return replace(finding, remarks=(*first, *finding.remarks), next_step=next_step)


def shape_result(shapes: ShapeDependence) -> ShapeResult:
    passing, failing, rows = shapes.passing, shapes.failing, shapes.wrong_rows
    sentences = [] if passing is None else [_boundary(shapes, passing)]
    if shapes.profile_matters:
        other = "fixed at that shape" if shapes.dynamic else "with a range of batch sizes"
        at = show_sizes(shapes.declared, failing)
        sentences.append(f"The profile decides: built {other}, it is right at {at}.")
    elif shapes.profile_matters is not None:
        sentences.append("The run-time shape decides, not the profile.")
    if rows:
        some = f"Wrong row{'s' * (len(rows) > 1)}: {listing(map(str, rows), 9)}."
        every = ["Every row is wrong."] * (shapes.batch > 1)
        sentences += every if len(rows) == shapes.batch else [some]
    sentences += ["A batch of equal rows hides it."] * shapes.needs_distinct_rows
    right = dict(passing) if passing else None
    return ShapeResult(" ".join(sentences), dict(failing), right, shapes.profile_matters, rows)


def _boundary(shapes: ShapeDependence, passing: Mapping[str, Shape]) -> str:
    failing, inputs = shapes.failing, shapes.declared
    moved = {
        (name, axis): ends
        for name in failing
        for axis, ends in enumerate(zip(passing[name], failing[name], strict=True))
        if ends[0] != ends[1]
    }
    # A first axis is the batch, unless the model has a word of its own for it.
    words = {(axis, name_of(inputs, name, axis).lower()) for name, axis in moved}
    if len(set(moved.values())) == 1 and all(
        axis == 0 and (len(word) < 2 or "batch" in word) for axis, word in words
    ):
        return "Right up to batch {}, wrong from {}.".format(*min(moved.values()))
    right, wrong = sizes(inputs, passing), sizes(inputs, failing)
    same = [size for size in right if size in wrong]
    ends = (", ".join(size for size in end if size not in same) for end in (right, wrong))
    start = f"At {', '.join(same)}, it is right" if same else "Right"
    return "{} up to {} and wrong from {}.".format(start, *ends)


def _other_version(fault: Fault) -> str:
    if (best := fault.right_on) is None:
        return ""
    engine = fault.trial.engine
    ours, theirs = ([int(p) for p in e.version.split(".") if p.isdecimal()] for e in (engine, best))
    move = "upgrade" if theirs > ours else "stay on or go back to it"
    move = move if best.kind == engine.kind else "switch to it"
    states = ("Fails", "builds") if fault.trial.experiment.build_only else ("Wrong", "right")
    return f"{states[0]} in {engine.version}, {states[1]} in {best.version}: {move}."
