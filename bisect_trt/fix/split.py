"""The last resort: the largest part for the candidate, and the remainder for ONNX Runtime.

The candidate's part is a problem of its own, with remedies of its own. What it still cannot take
joins the remainder, and the model is cut again.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bisect_trt.diagnose import diagnose
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.errors import InconclusiveError
from bisect_trt.experiment import Experiment, Oracle, Outcome, Profile, Span, Status
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.equivalence import Equivalence
from bisect_trt.fix.partition import Parts, partition
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.suggest import names_in
from bisect_trt.fix.verifier import Grade, Result
from bisect_trt.fix.write import split_paths, staged, staged_text
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.load import prepare, read_model
from bisect_trt.graph.types import fixed_shape, numpy_type
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.rounding import convert
from bisect_trt.session.start import Session

_MOST_CUTS = 8  # Each costs a diagnosis.
_CHAIN = '''"""Runs a model that `bisect-trt fix --split` cut into parts."""

from pathlib import Path

import onnxruntime

BEFORE, AFTER = {before!r}, {after!r}
ENGINE_INPUTS = {inputs!r}
OUTPUTS = {outputs!r}


def chain(infer, providers=("CPUExecutionProvider",)):
    """`infer` runs the engine, from arrays by name to arrays by name, as TrtRunner.infer does."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    before, after = (
        name and onnxruntime.InferenceSession(Path(__file__).with_name(name), options, providers)
        for name in (BEFORE, AFTER)
    )

    def step(session, values):
        if session:
            results = session.run(None, {{i.name: values[i.name] for i in session.get_inputs()}})
            values.update(zip((output.name for output in session.get_outputs()), results))

    def run(inputs):
        values = dict(inputs)
        step(before, values)
        results = infer({{name: values[name] for name in ENGINE_INPUTS}})
        values.update((name, value.copy()) for name, value in results.items())
        step(after, values)
        return {{name: values[name] for name in OUTPUTS}}

    return run
'''


@dataclass(frozen=True, eq=False)
class _Chain:
    """Answers for the whole model: the reference, then the engine, then the reference."""

    before: Graph | None
    draft: Draft
    after: Graph | None
    engine: Oracle
    reference: Equivalence

    def __call__(self, experiment: Experiment) -> Outcome:
        values, graph = dict(experiment.feeds), self.draft.graph
        self._on_reference(self.before, values)
        if not values.keys() >= graph.inputs.keys():
            return Outcome(Status.RUN_ERROR)
        outcome = self.engine(
            dataclasses.replace(
                experiment,
                nodes=frozenset(range(len(graph.nodes))),
                outputs=graph.outputs,
                feeds={name: _as_fed(graph, name, values[name]) for name in graph.inputs},
                config=self.draft.config,
                profiles=self.draft.problem.profiles,
            )
        )
        if outcome.failed:
            return outcome
        values.update(outcome.tensors)
        if outcome.status is Status.BUILT:
            self._on_reference(graph, values)
        self._on_reference(self.after, values)
        if not values.keys() >= set(experiment.outputs):
            return Outcome(Status.RUN_ERROR)
        return Outcome(Status.RAN, {name: values[name] for name in experiment.outputs})

    def begin(self, experiment: Experiment) -> bool:
        return False

    def prefetch(self, experiments: Iterable[Experiment]) -> None:
        """There is one engine, and it is built already."""

    def _on_reference(self, graph: Graph | None, values: dict[str, np.ndarray]) -> None:
        if graph is not None and values.keys() >= graph.inputs.keys():
            values.update(self.reference.evaluate(graph, values, Question()).tensors)


@dataclass(frozen=True, eq=False)
class Split:
    """The parts of a model, and the draft of the middle one that passes."""

    whole: Solver
    session: Session
    parts: Parts
    avoided: tuple[str, ...]
    solver: Solver  # Of the middle part.
    result: Result

    def __str__(self) -> str:
        graphs = (self.parts.middle, self.whole.problem.graph)
        kept, total = (len(graph.nodes) - len(graph.derived) for graph in graphs)
        return (
            f"leave {listing(self.avoided)} to ONNX Runtime, "
            f"and keep {kept} of {total} computing nodes for the engine"
        )

    def grade(self, before: Graph | None, draft: Draft, after: Graph | None) -> Grade:
        """The three in a row, against the whole original."""
        verifier = self.whole.verifier
        engine = self.session.engines.oracle(draft.graph)
        grade = verifier.through(_Chain(before, draft, after, engine, verifier.equivalence))
        built_only = self.session.engine.cannot_run
        return dataclasses.replace(grade, status=Status.BUILT) if built_only else grade

    def write(self, output: Path) -> tuple[Grade, tuple[str, ...]]:
        """Gives the grade of the very files, and the paths of those beside `output`."""
        first, last, script = split_paths(output)
        parts, draft = self.parts, self.result.draft
        surveys = [check.trial.expected.facts for check in self.whole.verifier.inputs]
        with contextlib.ExitStack() as stack:

            def saved(graph: Graph, path: Path) -> Graph:
                file = stack.enter_context(staged(graph, surveys, path))
                return prepare(read_model(file), file, self.session.scratch)

            middle = dataclasses.replace(draft, graph=saved(draft.graph, output))
            before = parts.before and saved(parts.before, first)
            after = parts.after and saved(parts.after, last)
            if not (grade := self.grade(before, middle, after)).passed:
                raise InconclusiveError(
                    f"The parts work until they are saved as files: {grade.objection}.",
                    "Report it with `run --bundle DIR`.",
                )
            text = _CHAIN.format(
                before=first.name if before else None,
                after=last.name if after else None,
                inputs=list(draft.graph.inputs),
                outputs=list(self.whole.problem.graph.outputs),
            )
            stack.enter_context(staged_text(text, script))
        written = ((first, before), (last, after), (script, text))
        return grade, tuple(str(path) for path, content in written if content)


def find_split(whole: Solver, session: Session, record: Record) -> Split | None:
    graph, survey = whole.problem.graph, whole.verifier.inputs[0].trial.expected.survey
    solver, avoided = whole, set[int]()
    for _ in range(_MOST_CUTS):
        named = (name for finding in solver.findings for name in names_in(finding))
        more = _holding(graph, solver.search.beyond) - avoided or _holding(graph, named) - avoided
        avoided |= more
        record.step("split")
        if not more or (parts := partition(graph, avoided, survey.facts)) is None:
            return None
        left = (node for part in (parts.before, parts.after) if part for node in part.nodes)
        if any(node.name in survey.substituted for node in left):
            return None  # ONNX Runtime has no kernel for it either.
        problem, aside = _problem_of(parts.middle, whole), Record(record.budget, parent=record)
        solver = Solver(
            diagnose(problem, session.context(problem.graph, aside), aside), session, aside
        )
        if (result := solver.solve()) is not None:
            names = tuple(graph.nodes[index].name for index in sorted(avoided))
            split = Split(whole, session, parts, names, solver, result)
            return split if split.grade(parts.before, result.draft, parts.after).passed else None
    return None


def _holding(graph: Graph, names: Iterable[str]) -> set[int]:
    wanted = set(names)
    return {
        index
        for index, node in enumerate(graph.nodes)
        if any(inner.name in wanted for inner in all_nodes([node]))
    }


def _problem_of(part: Graph, whole: Solver) -> Problem:
    """Its samples and profiles are what the whole model's become at the cut."""
    checks = [check for check in whole.verifier.inputs if check.given] or whole.verifier.inputs[:1]
    samples = []
    for check in checks:
        values = {**check.trial.expected.values(part.inputs), **check.trial.experiment.feeds}
        feeds = {name: _as_fed(part, name, values[name]) for name in part.inputs}
        samples.append(Sample(check.setup.sample.label, feeds))

    feeds = dict(samples[0].feeds)
    spans = {name: checks[0].trial.spans.of(name, value) or [None] for name, value in feeds.items()}

    def profile(position: int) -> Profile:
        free = (name for name in feeds if fixed_shape(part.inputs[name].type) is None)
        held = {name: Span((feeds[name].shape,) * 3) for name in free}
        return {**held, **{name: span for name in feeds if (span := spans[name][position])}}

    profiles = tuple(map(profile, range(len(whole.problem.profiles) or 1)))
    return Problem(part, samples, whole.problem.config, profiles if any(profiles) else ())


def _as_fed(graph: Graph, name: str, value: np.ndarray) -> np.ndarray:
    return convert(value, numpy_type(graph.element_type(name)))
