"""What quantisation costs a model, and why, in words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from bisect_trt.core.findings import Finding, Quantisation, QuantiserInfo
from bisect_trt.diagnose.classify.quantisation import QuantisationLoss
from bisect_trt.diagnose.explain.describe import Words, listing
from bisect_trt.diagnose.explain.evidence import confirmed, lacking
from bisect_trt.report.text import counted, number, size_of

SIMULATED = (
    "This simulates your INT8 engine, and does not run it: its Q/DQ nodes were placed from "
    "the calibration cache, and TensorRT may keep other layers in float."
)
ONLY_SIMULATED = (
    "The model agrees without INT8, but an implicit INT8 engine can only be simulated.",
    "`bisect-trt fix` with --max-error writes it with Q/DQ nodes, and verifies that engine.",
)


def in_words(cost: Quantisation, *, random: bool) -> Quantisation:
    data = "random data" if random else counted(cost.samples, "sample")
    summary = f"Quantisation moves the outputs by {size_of(cost.error)} on {data}"
    if cost.limit is not None:
        summary += f", {'within' if cost.acceptable else 'past'} your limit of {cost.limit:g}"
    elif cost.acceptable is not None:
        summary += f", and your judge refuses {cost.rejected or 'none'}"
    ranking = tuple(replace(each, reason=_reason(each)) for each in cost.ranking)
    return replace(cost, summary=f"{summary}.", remarks=tuple(_remarks(cost)), ranking=ranking)


def not_the_quantisers(cost: Quantisation) -> tuple[str, str]:
    """For a limit that fails even with every quantiser removed."""
    said = (
        f"The model is {size_of(cost.error)} from the float model, and still "
        f"{size_of(cost.floor)} with its quantisers removed, so none is named."
    )
    return said, "Check that --float-model is the file that was quantised, or loosen the limit."


def not_measured(problem: str) -> str:
    return f"What quantisation costs was not measured. {problem}"


def _remarks(cost: Quantisation) -> Iterator[str]:
    if cost.simulated:
        yield SIMULATED
    if cost.unscaled:
        yield f"Left in float, for want of a scale in the cache: {listing(cost.unscaled)}."
    if cost.uncounted and cost.against == "float activations":
        yield "The error from quantised weights is not counted: that takes --float-model."
    elif cost.uncounted:
        yield f"Not found in the float model, and so never named: {listing(cost.uncounted)}."
    if cost.acceptable is None:
        yield "Give --max-error to have this judged, and the quantisers to blame named."
    elif cost.acceptable and cost.limit is not None and (cost.total_error or 0) > cost.limit:
        yield "With the engine's own error on top, the outputs are past your limit."


def _reason(q: QuantiserInfo) -> str:
    if not q.cause:
        return ""
    unit = "" if q.per == "tensor" else f", as shares of each {q.per}'s range"
    ends, seen = (" to ".join(map(number, pair)) for pair in (q.range, q.values))
    steps = f"steps of {number(q.step)} for a typical value of {number(q.typical)}"
    if q.cause == "clipping":
        share = number(100 * q.clipped)
        return f"values run from {seen}, and {share}% lie outside its range of {ends}{unit}"
    if q.cause == "mask value":
        return f"it reads a mask's fill value, {number(q.mask)}, and has {steps}"
    if q.channel_peaks:
        peak, usual = map(number, q.channel_peaks)
        return (
            f"channel {q.channel} reaches {peak} and the median channel {usual}, so it has {steps}"
        )
    return f"it has {steps}; values run from {seen}, in a range of {ends}{unit}"


def _quantisation_loss(fault: QuantisationLoss, finding: Finding) -> Finding:
    cost = fault.cost
    culprits = [each for each in cost.ranking if each.culprit]
    scopes = {each.name: each.scope for each in culprits}
    few = "its only quantiser"
    if cost.quantisers > 1:
        few = f"{len(culprits)} of its {cost.quantisers} quantisers"
    them = "it" if len(culprits) == 1 else "them"
    cure = f"without {them}, the error is {size_of(cost.remaining)}"
    if cost.limit is None:
        cure += ", and your judge accepts"
    evidence = [
        confirmed("reference_shows_it", "the reference shows it, with no engine involved"),
        confirmed("removal_cures", cure),
    ]
    if cost.each_needed and len(culprits) > 1:
        evidence.append(confirmed("each_needed", "with any one put back, the limit fails"))
    summary = f"{cost.summary} Removing {few} cures that."
    if cost.simulated:
        simulated = "your INT8 engine was only simulated, and may quantise other layers"
        evidence.append(lacking("engine_shows_it", simulated))
        summary = f"Simulated INT8: {summary}"
    return replace(
        finding,
        nodes=tuple(replace(n, scope=scopes.get(n.name) or n.scope) for n in finding.nodes),
        cause="quantisation",
        summary=summary,
        affected_outputs=tuple(m.tensor for m in cost.outputs if m.state == "wrong"),
        evidence=tuple(evidence),
        next_step="`bisect-trt fix` tries better scales, and then leaves the fewest layers "
        "in float. Or quantise again, leaving out the nodes under Exclude.",
    )


def engine_over_limit(cost: Quantisation) -> tuple[str, str]:
    over = (
        f"On the engine the error against float is {number(cost.total_error or 0)}, over your limit"
    )
    return (
        f"{over}, which the model meets on the reference.",
        "`bisect-trt fix` writes a model that meets it on the engine too.",
    )


WORDS: Words = {QuantisationLoss: _quantisation_loss}
