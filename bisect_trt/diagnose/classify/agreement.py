"""What to say when the engines agree: what that covers, and where else the trouble may lie."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from bisect_trt.diagnose.explain.describe import listing, measurements, worst_elements
from bisect_trt.diagnose.explain.wording import engine_title
from bisect_trt.diagnose.problem import Judge, Problem
from bisect_trt.diagnose.record import Fault, Record
from bisect_trt.diagnose.reproduce.interface import interface_of
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.errors import InconclusiveError, InputError, first_line
from bisect_trt.experiment import Outcome, Status
from bisect_trt.findings import Evidence, Finding
from bisect_trt.inputs.conform import Slot, show_shape
from bisect_trt.numerics.compare import BLIND_ERROR, Comparison, State
from bisect_trt.numerics.symptom import Match, Symptom, WrongTensor
from bisect_trt.trial.trial import Observation

NOTABLE_ERROR = 0.03
_NOISE = "the model's own rounding or quantisation"


def conclude_agreement(problem: Problem, seen: list[Reproduction], record: Record) -> None:
    engine = seen[0].trial.context.engine
    for reproduction in seen:
        if reproduction.unjudged:
            name = reproduction.unjudged[0]
            found = reproduction.observation.comparisons[name]
            record.set(outputs=measurements(reproduction.observation.comparisons))
            raise InconclusiveError(
                f"The output {name} cannot be judged: {found.reason}.",
                "Try another input, or judge by --atol and --rtol.",
            )
        if reproduction.observation.symptom:
            record.warn(
                "The outputs pass your tolerance, but differ by more than rounding explains."
            )
    compared = [found for o in seen for found in o.observation.comparisons.values()]
    if not compared:
        raise InconclusiveError("No output of the model is a tensor, so none could be compared.")
    if problem.unhonoured:
        raise InconclusiveError(
            f"The engines agree, but our build lacks {listing(problem.unhonoured, 8)}, which can "
            "change the numbers.",
            "Check your own engine file with --engine.",
        )
    worst = max(found.error for found in compared)
    if worst > NOTABLE_ERROR:
        record.warn(
            f"An output is off by {worst:.0%}. Rounding explains that, but it may matter to you."
        )
    if all(sample.random for sample in problem.samples):
        record.warn(
            "The input was random, and many faults show only on real data: give it with --input."
        )
    record.set(checklist=_checklist(problem, seen[0].observation.outcome.types))
    record.close("agree", f"{engine_title(engine)} agrees with the reference.")


def export_fault(reproduction: Reproduction, judge: Judge | None, record: Record) -> Fault | None:
    """Compares what the user expects with the reference. A finding only if the engines agree."""
    trial, expected = reproduction.trial, reproduction.setup.sample.expected
    if not expected:
        return None
    theirs = trial.judge(Outcome(Status.RAN, expected))
    reference = trial.expected.values(theirs.comparisons)

    def differs(name: str, found: Comparison) -> bool:
        if judge and name in reference and reference[name].shape == expected[name].shape:
            return not judge(name, expected[name], reference[name])
        # A quantised model's noise can be as large as its signal, and then excuses anything.
        far = found.state is State.UNJUDGED and found.error > BLIND_ERROR
        return found.wrong or (far and name not in reproduction.unjudged)

    differing = {
        name: WrongTensor(reference[name], expected[name], found)
        for name, found in theirs.comparisons.items()
        if differs(name, found)
    }
    if not differing:
        if doubt := _doubt(theirs, judge is not None):
            record.warn(f"The expected outputs do not vouch for the export: {doubt}.")
        elif theirs.comparisons:
            record.note("The expected outputs match the reference, so the export is sound.")
        return None
    if reproduction.bad:
        same = theirs.match(reproduction.observation.symptom) is Match.SAME
        record.warn(
            "The expected outputs match the candidate, not the reference. That is natural if "
            "TensorRT wrote them. If your framework did, doubt the reference."
            if same
            else "The expected outputs match neither engine, so the export may be wrong as well."
        )
        return None
    names = tuple(differing)
    name, wrong = max(differing.items(), key=lambda item: item[1].comparison.wrong)
    count, elements = worst_elements(WrongTensor(wrong.actual, wrong.expected, wrong.comparison))
    proven = wrong.comparison.wrong
    summary = f"Both engines agree, and differ from the expected {listing(names)}."
    if not proven:
        summary += f" {_off_by(name, wrong.comparison)}, which {_NOISE} could explain."
    finding = Finding(
        "export",
        proven=proven,
        nodes=(),
        first_bad_tensor=name,
        summary=summary,
        affected_outputs=names,
        output_errors=measurements(theirs.comparisons),
        wrong_elements=count,
        worst_elements=elements,
        evidence=(Evidence("engines_agree", True, "the candidate matches the reference"),),
        next_step="Check the export (eval mode, traced branches) and the input's preprocessing. "
        "If trtexec wrote the expected values, give its command line with --trtexec."
        if proven
        else "Check the model before it was quantised or converted against the same values, "
        "or give a tolerance that you can accept.",
    )
    return Fault(
        finding, trial, observation=dataclasses.replace(theirs, symptom=Symptom(differing))
    )


def _doubt(theirs: Observation, tolerated: bool) -> str:
    """Why values that are not called wrong are still not close to the reference's."""
    for name, found in sorted(theirs.comparisons.items(), key=lambda item: -item[1].error):
        if found.error > NOTABLE_ERROR:
            excuse = "your tolerance allows" if tolerated else f"{_NOISE} could explain"
            return f"{_off_by(name, found)}, which {excuse}"
        if found.state is State.UNJUDGED:
            return f"{name} cannot be judged, as {found.reason}"
    return ""


def _off_by(name: str, found: Comparison) -> str:
    if math.isinf(found.error):
        return f"{name} has NaN or infinity elsewhere"
    return f"{name} is off by {100 * found.error:.3g}%"


def beyond_tolerance(reproduction: Reproduction) -> Fault:
    """The user's tolerance fails on outputs that are as close as rounding lets them be."""
    finding = Finding(
        "precision",
        proven=False,
        nodes=(),
        cause="rounding",
        summary="The outputs miss your tolerance, but healthy rounding alone would: "
        "no node is at fault.",
        output_errors=measurements(reproduction.observation.comparisons),
        next_step="Loosen the tolerance, or build in a wider type.",
    )
    return Fault(finding, reproduction.trial)


def check_engine_file(problem: Problem, ours: Reproduction, record: Record) -> None:
    """Only a fault that our own build shows too can be searched for."""
    record.step("check the engine file")
    theirs: Observation = ours.trial.observe(engine_file=problem.engine_file)
    if theirs.outcome.status is Status.BUILT:
        return
    if theirs.outcome.failed:
        raise InputError(
            f"{problem.engine_file} does not load or run here: "
            f"{first_line(theirs.outcome.message)}.",
            "An engine needs the model, TensorRT version and GPU that it was built for.",
        )
    if not theirs.comparisons:
        raise InputError(
            f"{problem.engine_file} has none of the model's outputs.", "Check the file."
        )
    wrong, judge = bool(theirs.symptom), problem.judge
    right = ours.trial.expected.values(n for n in theirs.comparisons if n in problem.graph.outputs)
    if judge:
        wrong = not all(judge(name, value, theirs.tensors[name]) for name, value in right.items())
    unjudged = not judge and any(c.state is State.UNJUDGED for c in theirs.comparisons.values())
    doubt = _doubt(theirs, judge is not None)
    if (wrong or (unjudged and not ours.unjudged)) and not ours.bad:
        record.set(outputs=measurements(theirs.comparisons))
        raise InconclusiveError(
            "Your engine file is wrong and our rebuild is right, so they were built differently."
            if wrong
            else f"Our rebuild is right, but your engine file may not be: {doubt}.",
            "Give the command that built it with --trtexec, or try --rebuilds 8.",
        )
    if doubt and not wrong:
        record.warn(f"Your engine file is not shown to be right: {doubt}.")
    elif not ours.bad:
        record.note("Your engine file agrees with the reference too.")
    elif theirs.match(ours.observation.symptom) is Match.SAME:
        record.note("Your engine file is wrong in the same way as our rebuild.")
    else:
        state = "wrong in another way" if wrong else "right on this input"
        record.warn(f"Your engine file is {state}: the findings are about our rebuild.")


def _checklist(problem: Problem, types: Mapping[str, str]) -> tuple[str, ...]:
    """`types` are the engine's own, which a caller has to follow."""
    interface = interface_of(problem.graph)

    def dtype(slot: Slot) -> str:
        taken = types.get(slot.name, slot.dtype.name)
        return taken if taken == slot.dtype.name else f"{taken} (not the model's {slot.dtype})"

    items = []
    for slot in interface.inputs:
        dynamic = slot.dims is None or any(isinstance(size, str) for size in slot.dims)
        shape = ", and call set_input_shape before every run" if dynamic else ""
        items.append(
            f"Feed '{slot.name}' as contiguous {dtype(slot)}, {show_shape(slot.dims)}{shape}."
        )
    items += [f"Read '{slot.name}' as {dtype(slot)}, by name." for slot in interface.outputs]
    if len(problem.profiles) > 1:
        items.append("Select the profile that holds your shape before you set the shape.")
    return tuple(items)
