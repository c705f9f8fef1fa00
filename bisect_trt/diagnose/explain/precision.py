"""The findings in which a number format runs out, and no engine is at fault."""

from __future__ import annotations

from dataclasses import replace

from bisect_trt.core.findings import Finding
from bisect_trt.diagnose.classify.lost_digits import LostDigits
from bisect_trt.diagnose.classify.overflows import Overflows
from bisect_trt.diagnose.classify.saturation import Saturation
from bisect_trt.diagnose.classify.tolerance import BeyondTolerance
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.explain.causes import message
from bisect_trt.diagnose.explain.describe import Words, listing, measurements
from bisect_trt.diagnose.explain.evidence import confirmed, engines_agree, lacking
from bisect_trt.diagnose.locate.stretches import Growth

_ROUNDS_ALIKE = "the reference is as far off when it rounds as the engine does"


def _overflows(fault: Overflows, finding: Finding) -> Finding:
    said = f"{finding.message}. In all, {len(fault.causes)} nodes overflow"
    rest = "that error leaves the outputs" if fault.more_is_wrong else "the outputs agree"
    if fault.reference_shows_it:
        alike = confirmed("reference_shows_it", "in that type, the reference has the same error")
    else:
        unlike = "in that type, the reference does not err as the engine does"
        alike = lacking("reference_shows_it", unlike)
    cure = f"with these nodes, and those that read them, in FP32, {rest}"
    evidence = [alike, confirmed("float32_cures", cure)]
    if fault.more_is_wrong:
        more = "the outputs are still wrong then, so these nodes are not the whole cause"
        evidence.append(lacking("outputs_agree", more))
    return replace(
        finding,
        first_bad_tensor=fault.trial.graph.writes[fault.causes[0].node][0],
        summary=f"{said}.",
        message=said,
        evidence=tuple(evidence),
        remarks=tuple(f"{message(fault.trial, cause)}." for cause in fault.causes[1:]),
        next_step="`bisect-trt fix` keeps these nodes in FP32.",
    )


def _magnified_rounding(fault: LostDigits, growth: Growth, finding: Finding) -> Finding:
    assert fault.observation is not None
    found = fault.observation.comparisons
    worst = max(fault.outputs, key=lambda name: found[name].error)
    off = notes.off_by(worst, found[worst])
    said = f"The output {off}, since the model magnifies ordinary rounding"
    right = f"{notes.every_section(growth.stretches)} is right"
    step = "This is no bug in the engine. If you can accept it, say so with --rtol or --judge"
    if fault.trial.engine.kind.has_own_release and fault.trial.experiment.config.tf32:
        step += ", or build with --no-tf32"
    return replace(
        finding,
        first_bad_tensor=growth.end,
        summary=f"{said}. {notes.grows_most(growth)}",
        message=said,
        affected_outputs=fault.outputs,
        evidence=(
            confirmed("reference_shows_it", _ROUNDS_ALIKE),
            confirmed("stretches_right", right),
            lacking("node_cures", "it is not shown that more precise nodes would cure it"),
        ),
        next_step=f"{step}.",
    )


def _lost_digits(fault: LostDigits, finding: Finding) -> Finding:
    if fault.growth and not fault.float32_cures:
        return _magnified_rounding(fault, fault.growth, finding)
    if fault.nodes:
        said = finding.message
        alone = "only the reference points at this node: it was not built in FP32 by itself"
    else:
        said = f"Rounding adds up through the model until it ruins {listing(fault.outputs)}"
        alone = "the error grows too evenly for one node to be blamed"
    return replace(
        finding,
        first_bad_tensor=next((fault.trial.graph.writes[i][0] for i in fault.nodes), None),
        summary=f"{said}.",
        message=said,
        affected_outputs=fault.outputs,
        output_errors=tuple(m for m in finding.output_errors if m.tensor in fault.outputs),
        evidence=(
            confirmed("reference_shows_it", _ROUNDS_ALIKE),
            confirmed("float32_cures", "with the whole model in FP32, the outputs agree"),
            lacking("node_cures", alone),
        ),
        remarks=(notes.grows_most(fault.growth),) if fault.growth else (),
        next_step="`bisect-trt fix` finds which nodes to keep in FP32.",
    )


def _saturation(fault: Saturation, finding: Finding) -> Finding:
    cure = "without that clipping, the error falls from {:.2g} to {:.2g}".format(*fault.errors)
    evidence = (engines_agree(fault), confirmed("unclipping_cures", cure))
    step = "Calibrate again on data like this input, or leave that tensor in float."
    return replace(finding, summary=f"{finding.message}.", evidence=evidence, next_step=step)


def _beyond_tolerance(fault: BeyondTolerance, finding: Finding) -> Finding:
    said = "The outputs miss your tolerance, "
    if fault.by_rounding:
        said += "but healthy rounding alone would: no node is at fault."
        step = "Loosen the tolerance, or build in a wider type."
        evidence = [confirmed("rounding_misses", "a rounded run of the reference misses it too")]
    else:
        said += "which the rounded reference meets. No node is shown to be wrong."
        step = "Try another input, or build in a wider type."
        evidence = [lacking("rounding_misses", "every rounded run of the reference meets it")]
    if count := fault.right_stretches:
        evidence.append(confirmed("stretches_right", f"{notes.every_section(count)} is right"))
    evidence.append(lacking("cut_fails", "no node is shown to be wrong, so none was built alone"))
    unsteady = "The results differ from run to run, so some may pass."
    return replace(
        finding,
        cause="rounding" if fault.by_rounding else "tolerance",
        summary=said,
        next_step=step,
        affected_outputs=fault.outputs,
        output_errors=measurements(fault.marked),
        remarks=() if fault.runs_alike else (unsteady,),
        evidence=tuple(evidence),
    )


WORDS: Words = {
    Overflows: _overflows,
    LostDigits: _lost_digits,
    Saturation: _saturation,
    BeyondTolerance: _beyond_tolerance,
}
