"""Says what a split is, in the fields of a fix."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

from bisect_trt.core.findings import Fix, Stage
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.fix.remedy import short_listing
from bisect_trt.fix.solve import Solver
from bisect_trt.fix.split import Split
from bisect_trt.fix.split.files import fallback_paths, paths_of, script_path
from bisect_trt.fix.verifier.grade import Grade, GradedDraft
from bisect_trt.numerics.compare import State
from bisect_trt.report.text import counted

_CROSSING = "Tensors cross to ONNX Runtime and back at every run."
_BEYOND = (
    "Where an engine would get no rows, or a shape outside its profile, the chain runs that stage "
    "on ONNX Runtime."
)


def described(split: Split, output: Path, describe: Callable[[GradedDraft, Solver], Fix]) -> Fix:
    """`describe` tells of one engine, as if it were the whole fix."""
    paths, engines = paths_of(split, output), {p: p.engine for p in split.engines if p.engine}
    fixes = {part: describe(engine.result, engine.solver) for part, engine in engines.items()}
    main, share = fixes[split.engines[0]], sum(part.share for part in engines)
    changes = [
        f"leave {short_listing(split.staying)} to ONNX Runtime, and keep "
        f"{share:.1%} of the arithmetic on {counted(len(engines), 'engine')}"
    ]
    for part, fix in fixes.items():
        where = f" in {paths[part].name}" if len(fixes) > 1 else ""
        changes += [change + where for change in fix.changes]
    costs = [_CROSSING, *(cost for fix in fixes.values() for cost in fix.costs)]
    if any(engine.result.draft.problem.profiles for engine in engines.values()):
        costs.append(_BEYOND)
    stages = (
        Stage(str(path), on_engine=True, share=part.share, flags=fixes[part].flags)
        if part.engine
        else Stage(str(path), on_engine=False, share=part.share)
        for part, path in paths.items()
    )
    step = "Build each engine with its flags above." if len(fixes) > 1 else main.next_step
    return dataclasses.replace(
        main,
        after=(),  # Any figures so far are those of one engine.
        covers=(),
        summary=(
            "The model is split, and its parts together agree with the original on ONNX Runtime."
        ),
        changes=tuple(changes),
        costs=tuple(dict.fromkeys(costs)),
        next_step=f"{step} {script_path(output).name} chains the parts.",
        stages=tuple(stages),
    )


def as_written(fix: Fix, split: Split, output: Path, grade: Grade) -> Fix:
    beside = [stage.path for stage in fix.stages if stage.path != str(output)]
    beside += map(str, fallback_paths(split, output).values())
    fix = dataclasses.replace(fix, path=str(output), parts=(*beside, str(script_path(output))))
    if unjudged := [name for name, found in grade.outputs.items() if found.state is State.UNJUDGED]:
        return dataclasses.replace(
            fix,
            summary="The model is split, and each engine agrees with the reference on its stage.",
            unchecked=(f"{listing(unjudged)} from end to end: rounding alone changes too much",),
        )
    return fix
