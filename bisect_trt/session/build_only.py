"""`--build-only`: a model that builds passes, and any other is diagnosed as with no GPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from bisect_trt.core.experiment import EngineInfo, Experiment, Oracle, Outcome, Status
from bisect_trt.diagnose import judge, our_build
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.explain import build_only as words
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.observe import ModelRun, without_running
from bisect_trt.diagnose.reproduce.whole_model import WholeModel, shapes_of
from bisect_trt.graph.index import Graph
from bisect_trt.inputs.interface import interface_of
from bisect_trt.numerics.evaluation import Rounding
from bisect_trt.session.start import Session
from bisect_trt.session.versions import diagnose_under_each
from bisect_trt.trial.context import Context, Listener


class BuildingSession(Session):
    """Whatever a step asks of it, its candidate is never run."""

    @property
    def engine(self) -> EngineInfo:
        return replace(super().engine, cannot_run=words.NOT_RUN)

    def context(self, graph: Graph, listener: Listener) -> Context:
        context = super().context(graph, listener)
        # The probes of rounding are runs too.
        return replace(context, oracle=_Building(context.oracle), rounding=lambda *_: Rounding())


@dataclass(frozen=True)
class _Building:
    """Changes the experiment itself, so that the journal never takes its answer for a run's."""

    oracle: Oracle

    def __call__(self, experiment: Experiment) -> Outcome:
        return self.oracle(replace(experiment, build_only=True))

    def begin(self, experiment: Experiment) -> bool:
        return self.oracle.begin(replace(experiment, build_only=True))

    def prefetch(self, experiments: Iterable[Experiment]) -> None:
        self.oracle.prefetch(replace(each, build_only=True) for each in experiments)


def build_under_each(
    problem: Problem, sessions: Sequence[Session], record: Record
) -> tuple[WholeModel, Session]:
    """Passes only once every interpreter has built the model. That needs no reference."""

    def built(problem: Problem) -> list[Subject] | None:
        subjects = []
        for session in sessions:
            if not (runs := _built(WholeModel(session.context(problem.graph, record), problem))):
                return None
            subjects.append(our_build(runs[0].model, runs))
        return subjects

    record.set(environment=sessions[-1].environment())
    record.step("build")
    if (subjects := built(problem)) is None:
        model, session = diagnose_under_each(problem, sessions, record)
        if not record.findings().only_built:
            return model, session
        problem = model.problem  # Shapes of our making were at fault, and have been mended.
        if built(problem) is None:
            raise words.unexplained()
    else:
        with record.under_way():
            for subject in subjects:
                judge(subject, record)
        model = subjects[-1].model
    _warn_of_free_shapes(problem, sessions[-1].engine, record)
    return model, sessions[-1]


def _built(model: WholeModel) -> list[ModelRun]:
    """Empty if a build fails. Under a profile, one engine serves every sample."""
    samples = model.problem.samples[: 1 if model.problem.profiles else None]
    distinct = {repr(shapes_of(sample.feeds)): sample for sample in reversed(samples)}
    runs = [without_running(model, sample) for sample in distinct.values()]
    return runs if all(each.trial.attempt().status is Status.BUILT for each in runs) else []


def _warn_of_free_shapes(problem: Problem, engine: EngineInfo, record: Record) -> None:
    ranged = {name for profile in problem.profiles for name in profile}
    fed = shapes_of(problem.samples[0].feeds)
    free = {
        slot.name: fed[slot.name]
        for slot in interface_of(problem.graph).inputs
        if slot.name not in ranged and slot.dims != fed[slot.name]
    }
    if free and engine.kind.trtexec:  # Other engines are built for no shape in particular.
        record.warn(words.at_one_shape(problem.graph.inputs, free))
