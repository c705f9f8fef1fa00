"""`--engine`: only a fault that our own build shows too can be searched for."""

from __future__ import annotations

from bisect_trt.diagnose.explain import notes, stops
from bisect_trt.diagnose.locate.layers import Layers
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.experiment import Status
from bisect_trt.numerics.compare import State
from bisect_trt.numerics.symptom import Match


def layers_of_both(ours: Reproduction) -> tuple[Layers, Layers]:
    """Theirs first. There are none without an engine file."""
    if not (file := ours.model.problem.engine_file):
        return (), ()
    return ours.trial.attempt(engine_file=file).layers, ours.observation.outcome.layers


def check_engine_file(ours: Reproduction) -> None:
    problem, listener = ours.model.problem, ours.trial.listener
    if not problem.engine_file:
        return
    listener.step("check the engine file")
    theirs = ours.trial.observe(engine_file=problem.engine_file)
    if theirs.outcome.status is Status.BUILT:
        return
    if not theirs.comparisons:
        raise stops.unusable_engine_file(problem.engine_file, theirs.outcome)
    accepted = ours.model.accepts(ours.trial, theirs)
    wrong = bool(theirs.symptom) if accepted is None else not accepted
    unjudged = accepted is None and State.UNJUDGED in {c.state for c in theirs.comparisons.values()}
    doubt = notes.doubt(theirs, tolerated=accepted is not None)
    if (wrong or (unjudged and not ours.unjudged)) and not ours.bad:
        listener.compared(theirs.comparisons)
        raise stops.engine_file_differs(None if wrong else doubt)
    if theirs.doubtful and not wrong:
        listener.warn(notes.engine_file_doubtful(doubt))
    elif not ours.bad or theirs.match(ours.observation.symptom) is Match.SAME:
        listener.note(notes.ENGINE_FILE_WRONG_ALIKE if ours.bad else notes.ENGINE_FILE_AGREES)
    else:
        listener.warn(notes.engine_file_unlike(wrong))
