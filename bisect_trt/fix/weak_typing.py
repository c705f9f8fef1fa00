"""The flags that hold the same nodes of the original in FP32, on weakly typed TensorRT."""

from __future__ import annotations

from dataclasses import replace

from bisect_trt.conversion.kept import Reason
from bisect_trt.core.experiment import BuildConfig, EngineInfo
from bisect_trt.core.findings import Attempt, Fix
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.flags import build_flags, can_name, constrained
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.verifier.grade import GradedDraft
from bisect_trt.graph.precision import can_widen
from bisect_trt.graph.types import PRECISION_TYPES
from bisect_trt.session.commands import format_flags, trtexec_flags

_ANY_WEAKLY_TYPED = EngineInfo("", precision_flags=True)


def with_weak_typing_flags(
    fix: Fix, result: GradedDraft, solver: Solver, engine: EngineInfo
) -> Fix:
    """Adds the flags. If the engine at hand takes them, they must first pass the verifier."""
    problem, graph = solver.problem, solver.problem.graph
    needed = [n for n in fix.float32_nodes if result.draft.kept.wide.get(n) is not Reason.SPEED]
    wide = [n for n in needed if n in graph.index and can_widen(graph, graph.index[n])]
    if (
        not wide
        or any(r.kind not in ("float32", "sums") for r in result.draft.plan)
        or not can_name(wide)
    ):
        return fix
    native = (k for k, t in PRECISION_TYPES.items() if t in map(graph.element_type, graph.producer))
    precision = problem.config.precision or next(native, "fp16")
    config = constrained(problem.config.but(precision=precision, strongly_typed=False), graph, wide)
    if not (engine.precision_flags and engine.kind.takes_settings):
        alone = constrained(BuildConfig(precision), graph, (*problem.config.pinned, *wide))
        return replace(fix, older_flags=tuple(trtexec_flags(alone, _ANY_WEAKLY_TYPED, graph)))
    grade = solver.verifier.full(Draft((), problem, graph, config))
    if not grade.passed:
        tried = Attempt("hold the same layers of the original by constraints", grade.objection)
        return replace(fix, attempts=(*fix.attempts, tried))
    flags = (*build_flags(config, problem.profiles, engine, graph), *format_flags(config, graph))
    return replace(fix, older_flags=flags, older_flags_verified=True)
