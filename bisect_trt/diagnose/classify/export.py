"""`--expected`: the user's framework gives other outputs than the reference does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.experiment import Outcome, Status
from bisect_trt.graph.types import PRECISION_TYPES, numpy_type
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.rounding import convert, is_float
from bisect_trt.numerics.symptom import Symptom, WrongTensor
from bisect_trt.thresholds import BLIND_ERROR
from bisect_trt.trial import Observation, Trial


@dataclasses.dataclass(frozen=True, eq=False)
class ExportDiffers(Fault):
    """Its observation is of the user's values, as if an engine had given them."""

    differing: tuple[Sample, ...] = ()  # The first is the one that is observed.
    agreeing: tuple[Sample, ...] = ()


def compare_expected(ours: Reproduction) -> Observation:
    """The outputs that the user expects of this sample. Those that differ are the symptom."""
    given, judge = ours.setup.sample.expected, ours.model.problem.judge
    trial = as_the_framework_rounds(ours.trial, given)
    theirs = trial.judge(Outcome(Status.RAN, given))
    reference = trial.expected.values(theirs.comparisons)

    def differs(name: str, found: Comparison) -> bool:
        if judge and name in reference and reference[name].shape == given[name].shape:
            return not judge(name, given[name], reference[name])
        # A quantised model's noise can be as large as its signal, and then excuses anything.
        far = found.state is State.UNJUDGED and found.error > BLIND_ERROR
        return found.wrong or (far and name not in ours.unjudged)

    differing = {
        name: WrongTensor(reference[name], given[name], found)
        for name, found in theirs.comparisons.items()
        if differs(name, found)
    }
    return dataclasses.replace(theirs, symptom=Symptom(differing))


def as_the_framework_rounds(trial: Trial, given: Mapping[str, np.ndarray]) -> Trial:
    """--fp16 is about the engine. The framework ran in 16 bits only if its values fit them."""
    config = trial.experiment.config
    if not config.precision:
        return trial
    low = numpy_type(PRECISION_TYPES[config.coarsest])
    floats = [value for value in given.values() if is_float(value.dtype)]
    if all(np.array_equal(value, convert(value, low), equal_nan=True) for value in floats):
        return trial
    return trial.but(config=config.unconstrained().but(precision="", also_bf16=False))
