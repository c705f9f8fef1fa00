"""What a 16-bit type costs a model, and how near its values come to the end of the range."""

from __future__ import annotations

import math
from dataclasses import replace

from bisect_trt.conversion.margin import RangeUse
from bisect_trt.conversion.study import ConversionStudy
from bisect_trt.core.findings import Conversion, Finding, Headroom
from bisect_trt.diagnose.classify.conversion import ConversionLoss
from bisect_trt.diagnose.classify.out_of_range import OutOfRange
from bisect_trt.diagnose.explain.causes import TITLES, message
from bisect_trt.diagnose.explain.describe import Words, listing
from bisect_trt.diagnose.explain.evidence import confirmed, lacking
from bisect_trt.diagnose.problem import Problem
from bisect_trt.quantisation.blame import measurements
from bisect_trt.quantisation.loss import Loss
from bisect_trt.report.text import counted, number

CAUSE = "conversion"


def headroom(nearest: RangeUse | None) -> Headroom | None:
    if nearest is None:
        return None
    return Headroom(nearest.tensor, nearest.peak, nearest.share, TITLES[nearest.dtype.name])


def little_room(nearest: RangeUse) -> str:
    title = TITLES[nearest.dtype.name]
    return (
        f"{nearest.tensor} reaches {nearest.share:.0%} of {title}'s range, so another input may "
        "overflow. `bisect-trt fix` writes a model with room to spare."
    )


def gate_passed(samples: int) -> str:
    if not samples:
        return "Overflow of 16 bits was not looked for: that takes real samples, with --input."
    return f"On the reference, no overflow spoils an output on {counted(samples, 'sample')}."


def graded(
    problem: Problem,
    study: ConversionStudy,
    loss: Loss,
    *,
    simulated: bool,
    nearest: RangeUse | None,
) -> Conversion:
    asked, within = problem.conversion.limit, study.limit.allows(loss)
    where = "Simulated on the reference" if simulated else "On the engine"
    size = f"are {number(loss.error)} from"
    if not math.isfinite(loss.error):
        size = "have NaN, infinity or another shape, unlike"
    summary = f"{where}, the outputs {size} the FP32 original's"
    summary += f" on {counted(len(study.everything), 'sample')}"
    if asked.max_error is not None:
        summary += f", {'within' if within else 'past'} your limit of {asked.max_error:g}"
    elif asked:
        summary += f", and your judge refuses {loss.rejected or 'none'}"
    outputs = measurements(loss, study.limit)
    return Conversion(f"{summary}.", outputs, simulated, asked.max_error, headroom(nearest))


def out_of_range(fault: OutOfRange) -> str:
    if not fault.causes:
        return f"Computed in its 16-bit types, the model gives wrong outputs on {fault.sample}."
    more = f" In all, {len(fault.causes)} nodes do." if len(fault.causes) > 1 else ""
    return f"On {fault.sample}, {message(fault.trial, fault.causes[0])}.{more}"


def _out_of_range(fault: OutOfRange, finding: Finding) -> Finding:
    spoilt = listing(finding.affected_outputs) or "an output"
    shown = f"in a simulation of the model's 16-bit types, {spoilt} comes out wrong"
    evidence = [confirmed("reference_shows_it", shown)]
    if fault.proven:
        cure = "with these nodes, and those that read them, in FP32, it is right"
        evidence.append(confirmed("float32_cures", cure))
    else:
        evidence.append(lacking("float32_cures", "no nodes were shown to cure it in FP32"))
    return replace(
        finding,
        summary=out_of_range(fault),
        evidence=tuple(evidence),
        remarks=tuple(f"{message(fault.trial, cause)}." for cause in fault.causes[1:]),
        next_step="`bisect-trt fix` writes a model that keeps what it needs in FP32.",
    )


def _conversion_loss(fault: ConversionLoss, finding: Finding) -> Finding:
    outputs, cure = fault.conversion.outputs, fault.cure
    if cure is None:
        beyond = "with every node in FP32, the outputs are still too far off"
        evidence = [lacking("float32_cures", beyond)]
        step = unreachable(converted=not fault.trial.experiment.config.precision)
    else:
        changes = [f"{counted(len(cure.wide), 'node')} in FP32"] if cure.wide else []
        if cure.summed:
            changes.append(f"FP32 sums in {counted(len(cure.summed), 'product')}")
        if cure.scaled:
            changes.append(f"{counted(len(cure.scaled), 'product')} scaled down")
        detail = f"with {listing(changes) or 'no change'}, the reference meets the limit"
        evidence = [confirmed("float32_cures", detail)]
        if not fault.proven:
            evidence.append(lacking("reference_shows_it", "only the engine is past the limit"))
        step = (
            "`bisect-trt fix` with the same flags makes the cheapest changes that meet the limit."
        )
    return replace(
        finding,
        cause=CAUSE,
        summary=fault.conversion.summary,
        affected_outputs=tuple(each.tensor for each in outputs if each.state != "right"),
        output_errors=outputs,
        evidence=tuple(evidence),
        next_step=step,
    )


def unreachable(*, converted: bool) -> str:
    """The next step if not even FP32 throughout meets the limit."""
    if converted:
        return (
            "The model's weights and constants are already rounded to 16 bits. Check that "
            "--float-model is the file that was converted, and give that file to "
            "`bisect-trt fix` with --fp16."
        )
    return "Loosen the limit: even in FP32, the engine's matrix products round too much to meet it."


WORDS: Words = {OutOfRange: _out_of_range, ConversionLoss: _conversion_loss}
