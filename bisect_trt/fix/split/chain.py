"""Runs the parts of a split in a row, and holds the result to the whole original.

Each engine has passed every check on the values that reach it. So where rounding alone decides
which rows the model picks, and its outputs cannot be compared, the chain is still accepted.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.reproduce.observe import Reproduction
from bisect_trt.diagnose.reproduce.samples import worst_outputs
from bisect_trt.diagnose.reproduce.whole_model import WholeModel, holds
from bisect_trt.errors import InconclusiveError
from bisect_trt.experiment import Experiment, Outcome, Status
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.split import Engine, Split
from bisect_trt.fix.split.crossing import as_fed
from bisect_trt.fix.verifier import Grade, Input
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Question
from bisect_trt.session.start import Session

Values = dict[str, np.ndarray]


def grade_chain(
    split: Split, files: Sequence[Graph | Draft], model: WholeModel, session: Session
) -> Grade:
    """`files` are the parts as they were saved. Raises if the chain is not right."""
    checks = split.whole.verifier.inputs
    runs = [dict(check.trial.experiment.feeds) for check in checks]
    uncut = dict(runs[0])
    for part, saved in zip(split.parts, files, strict=True):  # So each engine is loaded once.
        _on_reference(split, part.graph if isinstance(saved, Draft) else saved, uncut)
        if isinstance(saved, Graph):
            for values in runs:
                _on_reference(split, saved, values)
            continue
        assert part.engine is not None
        for values in runs:
            _on_engine(split, part.engine, saved, values, session)
        if not (grade := part.engine.solver.verifier.full(saved)).passed:
            raise _fails(f"an engine works until it is saved as a file: {grade.objection}")

    first = _seen(model, checks[0], uncut).observation.comparisons
    if not (checks[0].trial.expected.low_precision or all(c.right for c in first.values())):
        raise _fails("they are not the original on the reference")
    seen = [_seen(model, *pair) for pair in zip(checks, runs, strict=True)]
    for each in (each for each in seen if each.bad):
        wrong = each.observation.symptom.wrong or model.missed(each.trial, each.observation)
        raise _fails(f"{listing(wrong)} is wrong on {each.setup.sample.label}")
    return Grade(
        Status.BUILT if session.engine.cannot_run else Status.RAN,
        outputs=worst_outputs(seen),
        covers=tuple(check.setup.sample.label for check in checks),
    )


def _seen(model: WholeModel, check: Input, values: Values) -> Reproduction:
    observation = check.trial.judge(Outcome(Status.RAN, values))
    acceptable = model.accepts(check.trial, observation)
    return Reproduction(model, check.setup, check.trial, observation, acceptable=acceptable)


def _on_reference(split: Split, graph: Graph, values: Values) -> None:
    found = split.whole.verifier.equivalence.evaluate(graph, values, Question())
    if found.gaps:
        raise _fails(f"ONNX Runtime cannot run {listing(found.gaps)} in its part")
    values.update(found.tensors)


def _on_engine(
    split: Split, engine: Engine, draft: Draft, values: Values, session: Session
) -> None:
    """Or on ONNX Runtime, where the chain would be: with no GPU, and beyond the profile."""
    graph, profiles = draft.graph, draft.problem.profiles
    feeds = as_fed(graph, values)
    holding = [number for number, profile in enumerate(profiles) if holds(profile, feeds)]
    if profiles and not holding and not engine.open_ended:
        raise _fails("an engine's profile leaves out an input that the model's holds")
    if session.engine.cannot_run or (profiles and not holding):
        _on_reference(split, graph, values)
        return
    experiment = Experiment(frozenset(range(len(graph.nodes))), graph.outputs, feeds)
    outcome = session.engines.oracle(graph)(
        dataclasses.replace(
            experiment, config=draft.config, profiles=profiles, profile=min(holding, default=0)
        )
    )
    if outcome.failed:
        raise _fails(f"an engine fails in the chain: {outcome.said}")
    values.update(outcome.tensors)


def _fails(why: str) -> InconclusiveError:
    return InconclusiveError(
        f"The parts of the split were not written, since {why}.",
        "Report it with `run --bundle DIR`.",
    )
