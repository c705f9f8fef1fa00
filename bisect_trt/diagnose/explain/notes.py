"""The warnings and notes of a diagnosis, and the labels of the inputs that it makes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bisect_trt.core.experiment import Outcome, Shape
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.explain.sizes import show_feeds
from bisect_trt.diagnose.locate.stretches import Growth
from bisect_trt.errors import first_line
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.conform import show_shape
from bisect_trt.inputs.ties import ReferenceFailure, Ties
from bisect_trt.numerics.compare import Comparison
from bisect_trt.report.text import counted
from bisect_trt.thresholds import NOTABLE_ERROR
from bisect_trt.trial import Observation

BOUNDS = ("min", "opt", "max")
OWN_NOISE = "the model's own rounding or quantisation"
ONE_ENGINE = "The samples differ in shape, so one engine was built for their whole range."
ENGINE_FOR_EACH_SHAPE = "The samples differ in shape, and an engine was built for each shape."
RANDOM_INPUT = "The input was random, and many faults show only on real data: give it with --input."
RANDOM_VALUES_CHANGED = "The random input was kept to values on which ONNX defines every result."
PASSES_BEYOND_ROUNDING = (
    "The outputs pass your tolerance, but differ by more than rounding explains."
)
ENGINE_FILE_AGREES = "Your engine file agrees with the reference too."
ENGINE_FILE_WRONG_ALIKE = "Your engine file is wrong in the same way as our rebuild."
GOOD_MODEL_WRONG = "The --good model is not right on this input either, so it was not used."
EXPORT_SOUND = "The expected outputs match the reference, so the export is sound."
EXPECTED_AS_NEITHER = (
    "The expected outputs match neither engine, so the export may be wrong as well."
)
EXPECTED_DIFFERS = (
    "The expected outputs differ from the reference, so the export may be wrong as well."
)
EXPECTED_AS_CANDIDATE = (
    "The expected outputs match the candidate, not the reference. That is natural if "
    "TensorRT wrote them. If your framework did, doubt the reference."
)


def at_bound(origin: Sample, bound: int, *, moved: bool, distinct: bool | None) -> str:
    """The label of a sample that was filled up to a bound of the profile, or `moved` near one."""
    label = f"{origin.label} {'near' if moved else 'at'} {BOUNDS[bound]}"
    if distinct is None:  # It has no rows that could differ.
        return label
    return f"{label}, distinct rows" if distinct else f"{label}, copies"


def specialised(origin: Sample) -> str:
    return f"{origin.label} at opt, with shape-specialised kernels"


def wrong_samples(wrong: Sequence[Sample], count: int, untried: int = 0) -> str:
    share = f"{len(wrong)} of {counted(count, 'sample')} {'are' if len(wrong) > 1 else 'is'} wrong"
    rest = f" {counted(untried, 'more was', 'more were')} not run." if untried else ""
    return f"{share}: {listing((sample.label for sample in wrong), 12)}.{rest}"


def converted(name: str, given: np.dtype, taken: np.dtype) -> str:
    return f"The engine takes '{name}' as {taken}, not {given}."


def actual_transposed(name: str, given: Shape, shape: Shape) -> str:
    return f"Your {name} is {show_shape(given)}, and was transposed to {show_shape(shape)}."


def outside_profile(sample: Sample) -> str:
    return f"{sample.label} lies outside the profile, so it was only used to make inputs inside it."


def why_not(sample: Sample, refusal: ReferenceFailure) -> str:
    feeds = {name: value for name, value in sample.feeds.items() if name in refusal.inputs}
    shapes = show_feeds(refusal.declared, feeds)
    return f"the reference cannot run {refusal.node} at {shapes}: {first_line(refusal.reason)}"


def dropped(sample: Sample, refusal: ReferenceFailure) -> str:
    return f"{sample.label} was dropped, since {why_not(sample, refusal)}."


def unfair(sample: Sample, why: str) -> str:
    return f"{sample.label} was dropped, since engines may differ on it: {why}."


def random_resized(ties: Ties) -> str:
    needs = f": it needs {ties}" if ties.tied else ""
    return f"The random input was given sizes that the model can take{needs}."


def bound_moved(ties: Ties) -> str:
    how = "was tried at the nearest shapes inside"
    return f"The model needs {ties}, so a bound of the profile that breaks this {how}."


def profile_breaks_tie(ties: Ties) -> str:
    broken = f"The model needs {ties}, and a bound of the profile breaks this."
    return f"{broken} The engine fails under a corrected profile too, so the search used that one."


def covering_profile_fails(failure: Outcome) -> str:
    return f"The engine fails under our profile for the samples' whole range: {failure.said}."


def evaluator_stood_in(nodes: Sequence[str]) -> str:
    return f"ONNX's own evaluator stood in for ONNX Runtime at {listing(nodes)}."


def ran_elsewhere(nodes: Sequence[str]) -> str:
    return f"TensorRT did not run {listing(nodes)}: another provider did."


def random_nodes(nodes: Sequence[str]) -> str:
    return f"Not judged: {listing(nodes)}, being random. Both engines got the same random values."


def compared_around(nodes: Sequence[str]) -> str:
    how = "The parts of the model before and after were compared."
    return f"Not judged: {listing(nodes)}, which the reference does not implement. {how}"


def rows_mix(output: str) -> str:
    mix = f"The rows of a batch influence each other in {output}, in the reference too."
    return f"{mix} If they should not, look for a reduction or a reshape across the batch."


def notable_error(error: float) -> str:
    return f"An output is off by {error:.0%}. Rounding explains that, but it may matter to you."


def stretches_seen(ends: Mapping[str, Comparison]) -> str:
    wrong = sum(found.wrong for found in ends.values())
    return f"{wrong} of {counted(len(ends), 'short section')} wrong"


def every_section(count: int) -> str:
    """The code calls these stretches: a few nodes in a row, judged on the engine's own inputs."""
    if count == 1:
        return "the model, checked as one short section,"
    return f"each of {count:,} short sections of the model"


def made_by_marks(ends: Sequence[str]) -> str:
    marked = f"With inner tensors marked as outputs, the engine gets {listing(ends)} wrong."
    return f"{marked} Your build does not, or its outputs would be far further off."


def rounding_grows(growth: Growth) -> str:
    each = every_section(growth.stretches).capitalize()
    rounding = f"{each} is right for the inputs that it gets, so the error is rounding."
    return f"{rounding} {grows_most(growth)}"


def grows_most(growth: Growth) -> str:
    there = "is off by over 100%" if growth.there.error > 1 else off_by("", growth.there).strip()
    before = f"from {100 * growth.before:.2g}% just before"
    return f"It grows most at {growth.end}, which {there}, {before}."


def doubt(theirs: Observation, *, tolerated: bool) -> str:
    """Why values that are not called wrong are still not close to the reference's."""
    for name, found in theirs.doubtful.items():
        if found.error <= NOTABLE_ERROR:
            return f"{name} cannot be judged, as {found.reason}"
        excuse = "your tolerance allows" if tolerated else f"{OWN_NOISE} could explain"
        return f"{off_by(name, found)}, which {excuse}"
    return ""


def off_by(name: str, found: Comparison) -> str:
    if math.isinf(found.error):
        return f"{name} has NaN or infinity in other places than the reference"
    return f"{name} is off by {100 * found.error:.3g}%"


def export_doubtful(why: str) -> str:
    return f"The expected outputs do not confirm that the export is right: {why}."


def engine_file_doubtful(why: str) -> str:
    return f"Your engine file is not shown to be right: {why}."


def engine_file_unlike(*, wrong: bool) -> str:
    state = "wrong in another way" if wrong else "right on this input"
    return f"Your engine file is {state}: the findings are about our rebuild."


def disturbing_mark(mark: str, *, breaks: bool) -> str:
    how = "stops the engine from building or running" if breaks else "changes the other outputs"
    avoided = "It is not an output of your model, so the search left it alone."
    return f"Making {mark} an output {how}. {avoided}"


def acquitted(tensor: str) -> str:
    why = "that is not what makes your outputs wrong"
    return f"The engine gets {tensor} wrong when it is made an output, but {why}."


def masked(tensor: str) -> str:
    wrong = f"The engine gets {tensor} wrong when it is made an output"
    why = "correcting it changes nothing in your outputs"
    return f"{wrong}, but {why}. Run again once the other faults are fixed."


def more_wrong_stretches(ends: Sequence[str]) -> str:
    more = counted(len(ends), "more tensor")
    return f"Not followed up: the engine gets {more} wrong when marked as outputs: {listing(ends)}."
