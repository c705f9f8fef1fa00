"""Makes the finding of a fault: what all kinds share, and then the words for its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from bisect_trt.core.experiment import Shape
from bisect_trt.core.findings import Finding, ShapeResult, Tactic
from bisect_trt.diagnose.explain import (
    actual,
    causes,
    conversion,
    describe,
    engine_faults,
    export,
    precision,
    quantisation,
    saved_file,
    tactics,
)
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.sizes import name_of, show_sizes, sizes
from bisect_trt.diagnose.fault import Fault, ShapeDependence
from bisect_trt.report.text import shared_start

_WORDS = {
    **engine_faults.WORDS,
    **precision.WORDS,
    **saved_file.WORDS,
    **export.WORDS,
    **actual.WORDS,
    **tactics.WORDS,
    **quantisation.WORDS,
    **conversion.WORDS,
}


def finding_of(fault: Fault) -> Finding:
    trial, observed = fault.trial, fault.observation
    finding = Finding(
        fault.kind,
        fault.proven,
        describe.node_infos(trial, fault.nodes),
        hidden_by=fault.hiders,
        triggered_by=fault.triggers,
        cause=fault.cause.name if fault.cause else "",
        message=causes.message(trial, fault.cause) if fault.cause else "",
        affected_outputs=tuple(observed.symptom.wrong) if observed else (),
        output_errors=describe.measurements(observed.comparisons) if observed else (),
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
        finding = _with_inner_nodes(fault, fault.inner, finding)
    finding = _WORDS[type(fault)](fault, finding)
    if not fault.cut:
        failed = describe.not_right(finding.output_errors, finding.affected_outputs)
        finding = replace(finding, output_errors=failed)
    remarks = []
    if fault.uncovered_by:
        remarks.append(f"Seen in the changed model: {fault.uncovered_by}.")
    if fault.cured_by and fault.nodes:
        needs = listing(map(saved_file.culprit_of, fault.cured_by))
        remarks.append(f"It shows only with {needs}, though the file is valid in that.")
    return replace(
        finding,
        summary=_module_first(finding),
        remarks=(*remarks, *finding.remarks),
        next_step=_other_version(fault) or fault.advice or finding.next_step,
    )


def _with_inner_nodes(fault: Fault, inner: Fault, finding: Finding) -> Finding:
    """Names the nodes in the body of an If, Loop or Scan, in place of that node itself."""
    outer = fault.trial.graph.nodes[min(fault.nodes)].name
    if inner.proven:
        found = finding_of(inner).nodes
        shown = "These nodes are proven in its body alone."
    else:
        found = describe.node_infos(inner.trial, inner.nodes)
        shown = (
            "This node fails in the same way alone in an If, though its branch builds outside one."
        )
    nodes = tuple(replace(node, inside=(outer, *node.inside)) for node in found)
    return replace(finding, nodes=nodes, remarks=(f"The proof is for {outer}. {shown}",))


def _module_first(finding: Finding) -> str:
    """The summary, after the module of the nodes that it names, unless it tells that already."""
    nodes = [node for node in finding.nodes if not node.supporting]
    if not nodes or nodes[0].name not in finding.summary or "/" in nodes[0].name:
        return finding.summary  # A name such as `/encoder/layer.0/Add` begins with its module.
    paths = [node.scope.partition("(")[0].strip().split(".") for node in nodes]
    module = ".".join(shared_start(paths))
    if not module or module in (word.strip(".,:") for word in finding.summary.split()):
        return finding.summary
    return f"In {module}: {finding.summary}"


def shape_result(shapes: ShapeDependence) -> ShapeResult:
    passing, failing, rows = shapes.passing, shapes.failing, shapes.wrong_rows
    said = [] if passing is None else [_boundary(shapes, passing)]
    if shapes.profile_matters:
        other = "fixed at that shape" if shapes.dynamic else "with a range of batch sizes"
        at = show_sizes(shapes.declared, failing)
        said.append(f"The profile decides: built {other}, it is right at {at}.")
    elif shapes.profile_matters is not None:
        said.append("The run-time shape decides, not the profile.")
    if rows and len(rows) != shapes.batch:
        said.append(f"Wrong {'rows' if len(rows) > 1 else 'row'}: {listing(map(str, rows), 9)}.")
    elif len(rows) > 1:
        said.append("Every row is wrong.")
    if shapes.needs_distinct_rows:
        said.append("A batch of equal rows hides it.")
    right = dict(passing) if passing else None
    return ShapeResult(" ".join(said), dict(failing), right, shapes.profile_matters, rows)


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
