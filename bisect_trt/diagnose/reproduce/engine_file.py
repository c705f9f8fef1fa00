"""`--engine`: runs the user's own engine file on the inputs that our build was given."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.core.experiment import Status
from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.locate.layers import Layers
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.observe import ModelRun, observe_runs
from bisect_trt.diagnose.reproduce.samples import worst_outputs
from bisect_trt.numerics.symptom import Match


def observe_file(ours: Sequence[ModelRun]) -> list[ModelRun]:
    """Empty where no engine can run."""
    model, problem = ours[0].model, ours[0].model.problem
    model.listener.step("check the engine file")
    runs: list[ModelRun] = []
    for each in ours:
        if each.void:
            continue
        trial = each.trial.but(engine_file=problem.engine_file)
        outcome = trial.attempt()
        if outcome.status is Status.BUILT:
            return []
        if outcome.failed and problem.covering and each.setup.origin:
            continue  # The user never said that their engine takes this shape.
        theirs = observe_runs(model, each.setup, trial, trial.judge(outcome), first=not runs)
        if not runs and not theirs.observation.comparisons:
            raise stops.unusable_engine_file(problem.engine_file, outcome)
        runs.append(theirs)
    return runs


def layers_of_both(theirs: Sequence[ModelRun], ours: Sequence[ModelRun]) -> tuple[Layers, Layers]:
    return theirs[0].observation.outcome.layers, ours[0].observation.outcome.layers


def compare_with_rebuild(
    theirs: Sequence[ModelRun], ours: Sequence[ModelRun], *, passed: bool
) -> None:
    """Tells whether what is found in our build is also about the file."""
    listener = ours[0].model.listener
    if (bad := next((each for each in ours if each.bad), None)) is None:
        if not passed:
            listener.compared(worst_outputs(theirs))
        elif doubtful := next((each for each in theirs if each.observation.doubtful), None):
            doubt = notes.doubt(
                doubtful.observation, tolerated=doubtful.criterion is not Criterion.NOT_APPLIED
            )
            listener.warn(notes.engine_file_doubtful(doubt))
        else:
            listener.note(notes.ENGINE_FILE_AGREES)
        return
    same_input = next((each for each in theirs if each.setup is bad.setup), None)
    if same_input and same_input.observation.match(bad.observation.symptom) is Match.SAME:
        listener.note(notes.ENGINE_FILE_WRONG_ALIKE)
    elif same_input:
        listener.warn(notes.engine_file_unlike(wrong=same_input.bad))
