"""Runs the parts of a split in a row, and holds the result to the whole original.

Rounding can change which rows a model picks, and then its outputs cannot be compared. But ONNX
Runtime's parts are the reference itself. So the chain is right if its parts are the original, and
each engine is right on the very values that it was given.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bisect_trt.core.experiment import Experiment, Outcome, Status
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.reproduce.criterion import Criterion
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.diagnose.reproduce.samples import worst_outputs
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.split import SolvedStage, Split
from bisect_trt.fix.split.crossing import as_fed
from bisect_trt.fix.split.limits import fits, limits
from bisect_trt.fix.verifier.grade import Grade
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.numerics.compare import State
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.noise import may_decide
from bisect_trt.session.start import Session

Values = dict[str, np.ndarray]
_TURNED = "each engine is right, and its rounding turned a near tie"


@dataclass(eq=False)
class _Run:
    """The chain on one input."""

    check: Input
    values: Values
    # What each engine was given, and what it gave.
    engines: list[tuple[SolvedStage, Values, Outcome]] = field(default_factory=list)


def grade_chain(
    split: Split, files: Sequence[Graph | Draft], model: WholeModel, session: Session
) -> Grade:
    """`files` are the parts as they were saved. Raises if the chain is not right."""
    checks = split.whole.verifier.inputs
    runs = [_Run(check, dict(check.trial.experiment.feeds)) for check in checks]
    uncut = _Run(checks[0], dict(runs[0].values))
    for part, saved in zip(split.parts, files, strict=True):  # So each engine is loaded once.
        if isinstance(saved, Graph):
            for run in (uncut, *runs):
                _on_reference(split, saved, run.values)
            continue
        assert part.engine is not None
        _on_reference(split, part.engine.fallback or part.graph, uncut.values)
        for run in runs:
            _on_engine(split, part.engine, saved, run, session)
        grade = part.engine.solver.verifier.as_saved(saved, part.engine.result.draft)
        if not grade.passed:
            raise _fails(f"an engine works until it is saved as a file: {grade.objection}")

    exact = all(c.right for c in _seen(model, uncut).observation.comparisons.values())
    if not (exact or checks[0].trial.expected.low_precision):
        raise _fails("they are not the original on the reference")
    return Grade(
        Status.BUILT if session.engine.cannot_run else Status.RAN,
        outputs=worst_outputs([_judged(split, model, run) for run in runs]),
        covers=tuple(check.setup.sample.label for check in checks),
    )


def _judged(split: Split, model: WholeModel, run: _Run) -> ModelRun:
    seen, label = _seen(model, run), run.check.setup.sample.label
    if seen.criterion is Criterion.MISSED:
        missed = listing(model.missed(seen.trial, seen.observation))
        raise _fails(f"{missed} misses your criterion on {label}")
    wrong = seen.observation.symptom.wrong if seen.bad else {}
    if plainly := [name for name in wrong if name not in _behind_decisions(split)]:
        raise _fails(f"{listing(plainly)} is wrong on {label}")
    if wrong or seen.unjudged:
        for engine, feeds, outcome in run.engines:
            stage = engine.solver.verifier.inputs[0].trial.but(feeds=feeds)
            if off := stage.judge(outcome).symptom.wrong:
                raise _fails(f"{listing(off)} is wrong in the chain on {label}")
    comparisons = dict(seen.observation.comparisons)
    for name in wrong:
        comparisons[name] = replace(comparisons[name], state=State.UNJUDGED, reason=_TURNED)
    return replace(seen, observation=replace(seen.observation, comparisons=comparisons))


def _behind_decisions(split: Split) -> set[str]:
    """The outputs that ONNX Runtime picks or ranks, by what an engine has rounded."""
    graph = split.whole.problem.graph
    deciding = (
        graph.index[node.name]
        for part in split.parts[1:]
        for node in part.graph.nodes
        if part.engine is None and node.name in graph.index
        if any(may_decide(inner) and inner.op_type != "Cast" for inner in all_nodes([node]))
    )
    return set(graph.written_by(graph.descendants(set(deciding) - graph.derived)))


def _seen(model: WholeModel, run: _Run) -> ModelRun:
    trial = run.check.trial
    observation = trial.judge(Outcome(Status.RAN, run.values))
    criterion = model.by_criterion(trial, observation)
    return ModelRun(model, run.check.setup, trial, observation, criterion=criterion)


def _on_reference(split: Split, graph: Graph, values: Values) -> None:
    found = split.whole.verifier.equivalence.evaluate(graph, values, Question())
    if found.gaps:
        raise _fails(f"ONNX Runtime cannot run {listing(found.gaps)} in its part")
    values.update(found.tensors)


def _on_engine(
    split: Split, engine: SolvedStage, draft: Draft, run: _Run, session: Session
) -> None:
    """Runs a stage on its engine, or on ONNX Runtime with no GPU and beyond the profile."""
    graph, profiles = draft.graph, draft.problem.profiles
    feeds = as_fed(graph, run.values)
    fitting = [n for n, each in enumerate(limits(graph, profiles)) if fits(each, feeds)]
    if not fitting:
        _on_reference(split, engine.fallback or graph, run.values)
        return
    if session.engine.cannot_run:
        _on_reference(split, graph, run.values)
        return
    experiment = Experiment(frozenset(range(len(graph.nodes))), graph.outputs, feeds)
    outcome = session.engines.oracle(graph)(
        replace(experiment, config=draft.config, profiles=profiles, profile=fitting[0])
    )
    if outcome.failed:
        raise _fails(f"an engine fails in the chain: {outcome.said}")
    run.values.update(outcome.tensors)
    run.engines.append((engine, feeds, outcome))


def _fails(why: str) -> InconclusiveError:
    return InconclusiveError(
        f"The parts of the split were not written, since {why}.",
        "Report it with `run --bundle DIR`.",
    )
