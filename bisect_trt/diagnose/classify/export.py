"""`--expected`: the user's framework gives other outputs than the reference does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.graph.types import PRECISION_TYPES, numpy_type
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.contenders import ranked_axis
from bisect_trt.numerics.rounding import convert, is_float
from bisect_trt.numerics.symptom import Symptom, WrongTensor
from bisect_trt.thresholds import BLIND_ERROR
from bisect_trt.trial import Observation, Trial


@dataclasses.dataclass(frozen=True, eq=False)
class ExportDiffers(Fault):
    """Its observation is of the user's values, as if an engine had given them."""

    differing: tuple[Sample, ...] = ()  # The first is the one that is observed.
    agreeing: tuple[Sample, ...] = ()


def compare_expected(ours: ModelRun) -> Observation:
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


def left_to_the_framework(trial: Trial) -> dict[str, int]:
    """The tensors that a right export may give otherwise, each with the node that is why.

    A framework draws its own random numbers, and orders equal scores in its own way. A Dropout is
    not excused, since it draws only if it was left in training mode.
    """
    graph, found = trial.graph, dict[str, int]()
    for index, node in enumerate(graph.nodes):
        if index in graph.random and node.op_type != "Dropout":
            starts = graph.writes[index]
        elif node.op_type == "TopK" and _has_equal_scores(trial, index):
            starts = graph.writes[index][1:]
        else:
            continue
        below = graph.descendants(i for name in starts for i in graph.consumers.get(name, ()))
        found = dict.fromkeys((*starts, *graph.written_by(below)), index) | found
    return found


def _has_equal_scores(trial: Trial, index: int) -> bool:
    """Among those that are picked, and the first that is not."""
    node = trial.graph.nodes[index]
    known = {**trial.experiment.feeds, **trial.expected.values([node.input[0], node.output[0]])}
    if not known.keys() >= {node.input[0], node.output[0]}:
        return False
    scores, top = (
        np.moveaxis(known[n], ranked_axis(node), -1) for n in (node.input[0], node.output[0])
    )
    if not top.size:
        return False
    picked = (scores >= top.min(-1, keepdims=True)) & (scores <= top.max(-1, keepdims=True))
    ordered = np.sort(top)
    return bool(picked.sum() > top.size or (ordered[..., 1:] == ordered[..., :-1]).any())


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
