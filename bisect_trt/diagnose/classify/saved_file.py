"""Every verdict is about the user's file. Our working copy counts only if it errs as that does.

If it does not, the difference is the lead: the file is built with just some of our changes.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx

from bisect_trt.core.experiment import Form, Status
from bisect_trt.core.findings import FileChange, Kind
from bisect_trt.diagnose.classify.overflows import overflowing_piece
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.locate.pieces import Piece, explaining_piece
from bisect_trt.diagnose.locate.unfused import can_look_unfused
from bisect_trt.diagnose.reduce.failures import Failure
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.graph.annotations import annotated, stale_annotations
from bisect_trt.numerics.symptom import Match
from bisect_trt.trial import Observation, Trial

# Each is a whole build. When they run out, the changes still cure, but need not be the fewest.
_MOST_NARROWING_BUILDS = 12


class FileFault(Fault):
    """It lies in how the file is saved, and in no node."""


@dataclass(frozen=True, eq=False)
class Baseline:
    """How the symptom of the user's file relates to our working copy."""

    trial: Trial | None  # To search for nodes in. None if the file's own fault is all there is.
    observation: Observation
    cured_by: tuple[FileChange, ...] = ()
    in_file: bool = False  # The way in which the file is saved is a fault of its own.
    piece: Piece | None = None  # Of the copy, if one gives the file's own wrong values.


def file_fault(trial: Trial, observed: Observation, cure: tuple[FileChange, ...]) -> FileFault:
    stale = any(change.kind == "stale annotations" for change in cure)
    kind: Kind = "fusion"
    if stale:
        kind = "model"
    elif observed.outcome.failed:
        kind = "unsupported"
    return FileFault(trial, kind, proven=bool(cure), observation=observed, cured_by=cure)


def compare_with_copy(trial: Trial, observed: Observation) -> Baseline:
    """`observed` is the bad observation of `trial`, which is the model as saved."""
    unblameable = observed.outcome.status in (Status.OUT_OF_MEMORY, Status.HARNESS_ERROR)
    if trial.experiment.form is Form.COPY or unblameable:
        return Baseline(trial, observed)
    copy = trial.but(form=Form.COPY)
    # Then the copy has the file's own fault, and need not be built whole.
    for find in (overflowing_piece, explaining_piece):
        if observed.symptom and (piece := find(copy, observed.symptom)):
            return Baseline(copy, _with_our_names(trial, observed, None), piece=piece)
    trial.listener.step("check our copy")
    ours = copy.observe(unfused=True) if observed.symptom and can_look_unfused(copy) else None
    if ours is None or not _alike(trial, observed, ours):
        ours = copy.observe()
    if _alike(trial, observed, ours):
        return Baseline(copy, _with_our_names(trial, observed, ours))

    still_bad = _is_bad(ours)

    def cures(changes: Sequence[FileChange]) -> bool:
        changed = trial.observe(changes=tuple(changes))
        return not _is_bad(changed) or (still_bad and _alike(trial, ours, changed))

    cure = _fewest_changes(trial, cures)
    kinds = {change.kind for change in cure}
    same_stage = still_bad and ours.outcome.status is observed.outcome.status
    # Inlining changes the names in an error, and a right annotation is no fault of the file.
    harmless = {"annotations", "functions"} if same_stage else {"annotations"}
    if kinds - harmless:
        return Baseline(copy if still_bad else None, ours, cure, in_file=True)
    if same_stage and "annotations" not in kinds:
        return Baseline(copy, _with_our_names(trial, observed, ours))
    faithful = trial.but(form=Form.FAITHFUL)
    again = faithful.observe()
    if _alike(trial, observed, again):
        return Baseline(faithful, _with_our_names(trial, observed, again), cure)
    return Baseline(None, observed, cure, in_file=True)


def stale_in(trial: Trial) -> dict[str, tuple[onnx.TypeProto, onnx.TypeProto]]:
    shapes = {name: fact.shape for name, fact in trial.expected.facts.items()}
    return stale_annotations(trial.graph, shapes)


def _is_bad(observation: Observation) -> bool:
    return observation.outcome.failed or bool(observation.symptom)


def _alike(trial: Trial, one: Observation, other: Observation) -> bool:
    if one.outcome.failed:
        return Failure.of(trial.graph, one.outcome).resembles(trial.graph, other.outcome)
    if trial.repeats.runs_differ or trial.repeats.builds > 1:
        return not other.symptom.wrong.keys().isdisjoint(one.symptom.wrong)
    return other.match(one.symptom) is Match.SAME


def _with_our_names(trial: Trial, theirs: Observation, ours: Observation | None) -> Observation:
    """The user's symptom. Where the engine speaks of nodes, it must use the names that we know."""
    if ours and theirs.outcome.failed:
        return ours
    named = [name for layer in theirs.outcome.layers for name in layer.nodes]
    if named and all(name in trial.graph.index for name in named):
        return theirs
    outcome = dataclasses.replace(theirs.outcome, layers=ours.outcome.layers if ours else ())
    return dataclasses.replace(theirs, outcome=outcome)


def _fewest_changes(
    trial: Trial, cures: Callable[[Sequence[FileChange]], bool]
) -> tuple[FileChange, ...]:
    """Nothing, if no change cures it, or if merely reading and writing the file does."""
    graph, stale, builds = trial.graph, stale_in(trial), itertools.count()
    assert graph.saved is not None
    right = (value.name for value in annotated(graph.model.graph) if value.name not in stale)
    offered = (
        FileChange("stale annotations", tuple(stale)),
        *graph.saved.changes,
        FileChange("annotations", tuple(dict.fromkeys(right))),
    )
    changes = [change for change in offered if change.names]
    if not changes or not cures(changes) or cures([]):
        return ()
    changes = minimal_subset(changes, cures)
    for position, change in enumerate(changes):
        if change.kind in ("stale annotations", "annotations", "external weights"):

            def holds(names: list[str], at: int = position) -> bool:
                fewer = FileChange(changes[at].kind, tuple(names))
                affordable = next(builds) < _MOST_NARROWING_BUILDS
                return affordable and cures([*changes[:at], fewer, *changes[at + 1 :]])

            changes[position] = FileChange(change.kind, tuple(minimal_subset(change.names, holds)))
    return tuple(changes)
