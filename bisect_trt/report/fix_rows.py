"""What is said of a fix, in the terminal and on the HTML page."""

from __future__ import annotations

import shlex

from bisect_trt.core.findings import Findings, Fix, Recovery, Stage
from bisect_trt.report import conversion
from bisect_trt.report.text import counted, error_of, where, worst_first


def fix_rows(
    fix: Fix, findings: Findings, most_characters: int = 300
) -> list[tuple[str, list[str]]]:
    """A label and its lines, for each thing that there is to say of a fix."""
    checked = "; ".join(fix.covers)
    if len(checked) > most_characters:
        checked = f"{counted(len(fix.covers), 'input')}, {where('fix.covers')}"
    older = shlex.join(fix.older_flags)
    if older and fix.older_flags == fix.flags:
        older = "the same flags"
    if len(older) > most_characters:
        older = f"the flags {where('fix.older_flags')}"
    how = "on weakly typed TensorRT, build the original (not checked)"
    how = "build the original (built and checked)" if fix.older_flags_verified else how
    total = str(fix.node_count or findings.model.get("nodes", "?"))  # Older files have no count.
    rows = {
        "Model": [fix.path],
        "Beside": [*fix.parts, fix.timing_cache] if fix.timing_cache else [*fix.parts],
        "Changes": [*fix.changes],
        "Stages": [_stage(stage) for stage in fix.stages],
        "Cost": [*fix.costs],
        "FP32": conversion.kept_lines(fix, total),
        "Range": conversion.headroom_lines(fix.headroom),
        "Left": _left(fix.recovery) if fix.recovery else [],
        "Error": [*_errors(fix), *(_held_out(fix.recovery) if fix.recovery else ())],
        "Limit": conversion.limit_lines(fix.conversion),
        "Latency": [conversion.speed_line(fix) if fix.converted_to else _latency(fix)],
        "Checked": [checked],
        "Unknown": [*fix.unchecked],
        "Tried": _tried(fix),
        "Flags": [] if fix.stages else [shlex.join(fix.flags)],
        "Or": [f"{how} with:", older] if older else [],
        "Next": [fix.next_step],
    }
    return [(label, lines) for label, lines in rows.items() if any(lines)]


def _stage(stage: Stage) -> str:
    said = f"{stage.path}: {stage.share:.1%} of the arithmetic, on "
    if not stage.on_engine:
        return f"{said}ONNX Runtime"
    return f"{said}an engine built with {shlex.join(stage.flags) or 'no special flags'}"


def _errors(fix: Fix) -> list[str]:
    if fix.converted_to:
        return conversion.error_lines(fix)
    before = {found.tensor: error_of(found) for found in fix.before}
    after = "after, simulated" if fix.simulated else "after"
    lines = []
    for found in worst_first(fix.after):
        earlier = f"{before[found.tensor]} before, " if found.tensor in before else ""
        lines.append(f"{found.tensor}: {earlier}{error_of(found)} {after}")
    return lines


def _latency(fix: Fix) -> str:
    timings = {
        "before": fix.latency_before,
        "after": fix.latency_after,
        "all in FP32": fix.latency_float32,
    }
    return ", ".join(f"{1e3 * s:.3g} ms {when}" for when, s in timings.items() if s)


def _tried(fix: Fix) -> list[str]:
    """Attempts share most of their steps, so each line tells how it differs from the one before."""
    lines: list[str] = []
    before: list[str] = []
    for attempt in fix.attempts:
        if attempt.result in ("works", "builds"):
            continue
        steps = (attempt.remedy or "no other change").split("; ")
        new = [step for step in steps if step not in before]
        said = "; ".join(steps)
        if not new and (dropped := [step for step in before if step not in steps]):
            said = f"as above, but do not {'; '.join(dropped)}"
        if new and len(new) < len(steps):
            how = "as above, and also" if set(before) < set(steps) else "as above, but instead"
            said = f"{how} {'; '.join(new)}"
        lines.append(f"{said}: {attempt.result}")
        before = steps
    return lines


def _left(recovery: Recovery) -> list[str]:
    quantisers = f"{recovery.quantisers_left} of {counted(recovery.quantisers, 'quantiser')}"
    layers = f"{recovery.layers_left} of {counted(recovery.layers, 'layer')}"
    return [f"{quantisers}, and {layers} still quantised"]


def _held_out(recovery: Recovery) -> list[str]:
    return [conversion.how_chosen(recovery.chosen_on, recovery.held_out, recovery.held_out_error)]
