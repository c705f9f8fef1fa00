"""`--expected`: the user's framework gives other outputs than both engines do."""

from __future__ import annotations

import dataclasses

from bisect_trt.diagnose.classify import saturation
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.diagnose.reproduce.whole_model import Setup, WholeModel
from bisect_trt.experiment import Outcome, Status
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.symptom import Match, Symptom, WrongTensor
from bisect_trt.thresholds import BLIND_ERROR


class ExportDiffers(Fault):
    """Its observation is of the user's values, as if an engine had given them."""


def by_reference_alone(model: WholeModel) -> list[Fault]:
    """For the first sample whose expected outputs differ, where no engine can run."""
    for sample in (sample for sample in model.problem.samples if sample.expected):
        trial = model.trial(sample.feeds)
        unrun = Reproduction(model, Setup(sample), trial, trial.judge(Outcome(Status.BUILT)))
        if fault := compare_expected(unrun):
            return [saturation.behind(fault) or fault]
    return []


def compare_expected(ours: Reproduction) -> ExportDiffers | None:
    """Compares what the user expects with the reference. A fault only if the engines agree."""
    trial, given, judge = ours.trial, ours.setup.sample.expected, ours.model.problem.judge
    if not given:
        return None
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
    if differing and not ours.bad:
        proven = any(wrong.comparison.wrong for wrong in differing.values())
        seen = dataclasses.replace(theirs, symptom=Symptom(differing))
        return ExportDiffers(trial, "export", proven=proven, observation=seen)
    if differing and ours.observation.outcome.failed:
        trial.listener.warn(notes.EXPECTED_DIFFERS)
    elif differing:
        same = theirs.match(ours.observation.symptom) is Match.SAME
        trial.listener.warn(notes.EXPECTED_AS_CANDIDATE if same else notes.EXPECTED_AS_NEITHER)
    elif theirs.doubtful:
        trial.listener.warn(notes.export_doubtful(notes.doubt(theirs, judge is not None)))
    elif theirs.comparisons:
        trial.listener.note(notes.EXPORT_SOUND)
    return None
