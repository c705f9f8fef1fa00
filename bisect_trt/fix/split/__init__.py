"""The last resort: engines for all that they can take, and ONNX Runtime for the steps between.

Each engine's stage is a problem of its own, with remedies of its own. What it still cannot take
joins the nodes that stay, and the model is cut again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx

from bisect_trt.definitions import in_standard_onnx
from bisect_trt.diagnose import diagnose
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.split.crossing import Crossing
from bisect_trt.fix.split.partition import Partition, StageNodes
from bisect_trt.fix.split.uneven import uneven_trials
from bisect_trt.fix.suggest import names_in
from bisect_trt.fix.verifier.grade import GradedDraft
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.session.start import Session

_MOST_CUTS = 8  # Each costs a diagnosis.


@dataclass(frozen=True, eq=False)
class SolvedStage:
    """The draft of a stage that passes."""

    solver: Solver
    result: GradedDraft
    fallback: Graph | None  # The stage for ONNX Runtime, if the engine's file may not do.


@dataclass(frozen=True, eq=False)
class SplitPart:
    graph: Graph  # As it was cut out.
    share: float  # Of the model's arithmetic.
    engine: SolvedStage | None = None  # None for ONNX Runtime's.


@dataclass(frozen=True, eq=False)
class Split:
    """A model's parts in running order."""

    whole: Solver
    parts: Sequence[SplitPart]
    staying: tuple[str, ...]  # The nodes that no engine could have.

    @property
    def engines(self) -> list[SplitPart]:
        """The one with the most arithmetic is first."""
        return sorted((part for part in self.parts if part.engine), key=lambda part: -part.share)


def find_split(whole: Solver, model: WholeModel, session: Session, record: Record) -> Split | None:
    graph, checks = whole.problem.graph, whole.verifier.inputs
    solved: dict[StageNodes, SplitPart] = {}
    avoided = _in_the_way(graph, whole, set())
    if not avoided:
        return None
    profiles = whole.problem.profiles
    uneven = [uneven_trials(model, profile) for profile in profiles]
    for _ in range(_MOST_CUTS):
        record.step("split")
        partition = Partition(graph, avoided, checks[0].trial.expected.survey)
        if partition.unrunnable:
            record.warn(
                f"A split would leave {listing(partition.unrunnable)} to ONNX Runtime, which "
                "cannot run that part. Load the model in ONNX Runtime to see why."
            )
        if not partition.is_possible:
            return None
        crossing = Crossing(partition, checks, profiles, uneven)
        parts, more = [], set[int]()
        for stage in partition.stages:
            part = partition.model_of(stage, crossing.described(stage))
            if not stage.on_engine:
                parts.append(SplitPart(in_standard_onnx(part), stage.share))
                continue
            if stage not in solved:
                solver = _solver_of(part, crossing, whole.problem, session, record)
                if (result := solver.solve()) is None:
                    # With no node to blame, none of the stage can be trusted to the engine.
                    more |= _in_the_way(graph, solver, avoided) or stage.nodes - graph.derived
                    continue
                fallback = _fallback(part, result.draft, any_rank=crossing.may_change_rank(stage))
                solved[stage] = SplitPart(part, stage.share, SolvedStage(solver, result, fallback))
            parts.append(solved[stage])
        if not more:
            return Split(
                whole, parts, tuple(graph.nodes[i].name for i in sorted(partition.staying))
            )
        avoided |= more
    return None


def _fallback(part: Graph, draft: Draft, *, any_rank: bool) -> Graph | None:
    """An engine's file states ranks, and ONNX Runtime has no plugins and few BF16 kernels."""
    is_foreign = in_standard_onnx(part) is not part or draft.problem.config.precision == "bf16"
    if not (any_rank or is_foreign):
        return None
    model = onnx.ModelProto()
    model.CopyFrom(part.model)
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return in_standard_onnx(Graph(model, part.weights_folder))


def _in_the_way(graph: Graph, solver: Solver, known: set[int]) -> set[int]:
    named = (name for finding in solver.findings for name in names_in(finding))
    return _holding(graph, solver.search.stuck_at) - known or _holding(graph, named) - known


def _holding(graph: Graph, names: Iterable[str]) -> set[int]:
    wanted = set(names)
    return {
        index
        for index, node in enumerate(graph.nodes)
        if any(inner.name in wanted for inner in all_nodes([node]))
    }


def _solver_of(
    part: Graph, crossing: Crossing, whole: Problem, session: Session, record: Record
) -> Solver:
    profiles = crossing.profiles(part)
    problem = Problem(
        part,
        crossing.samples(part, profiles),
        whole.config,
        profiles,
        conversion=whole.conversion,
        to_cure=whole.to_cure,
        random_nodes=whole.random_nodes,
    )
    own_record = Record(record.budget, parent=record)
    model = diagnose(problem, session.context(part, own_record), own_record)
    session.engines.budget.check_time()
    return Solver(model, session, own_record)
