"""Says before any build if no fix of a model could be verified."""

from __future__ import annotations

from collections.abc import Collection

from bisect_trt.core.experiment import Experiment
from bisect_trt.definitions import in_standard_onnx
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.problem import Problem
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.random_draws import unrecordable
from bisect_trt.graph.index import all_nodes
from bisect_trt.graph.types import is_standard
from bisect_trt.numerics.evaluation import Question
from bisect_trt.session.start import Session

_CANNOT = "No fix can be verified, since"


def check_at_the_start(problem: Problem, session: Session) -> None:
    """The reference runs only as far as the first node of each operator that ONNX lacks."""
    graph = in_standard_onnx(problem.graph)
    first: dict[str, int] = {}
    for index, holder in enumerate(graph.nodes):
        for node in (node for node in all_nodes([holder]) if not is_standard(node)):
            first.setdefault(node.op_type, index)
    lacking = []
    if outputs := tuple(graph.written_by(set(first.values()))):
        asked = Experiment(frozenset(graph.ancestors(outputs)), outputs, problem.samples[0].feeds)
        gaps = session.reference(graph, session.engine.float32_bits)(asked, Question()).gaps
        custom = {graph.nodes[index].name for index in first.values()}
        lacking = [name for name, gap in gaps.items() if name in custom and not gap.invalid]
    check_verifiable(problem, lacking)


def check_verifiable(problem: Problem, gaps: Collection[str]) -> None:
    """`gaps` are the nodes that the reference cannot compute."""
    if gaps:
        raise InconclusiveError(
            f"{_CANNOT} the reference cannot compute {listing(gaps)}.",
            "Say what a plugin computes with --definitions, or cut the model before it.",
        )
    if random := unrecordable(problem.graph):
        raise InconclusiveError(
            f"{_CANNOT} the draws of {listing(random)} cannot be recorded.",
            "Export it in opset 11 or later, with RandomNormal or RandomUniform outside any body.",
        )
    if problem.unhonoured:
        raise InconclusiveError(
            f"{_CANNOT} our build lacks {listing(problem.unhonoured)}.",
            "Leave those flags out of --trtexec.",
        )
