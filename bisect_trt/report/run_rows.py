"""The terminal's rows for a run as a whole, in as much detail as there is room for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text

from bisect_trt.core.findings import Covered, Findings
from bisect_trt.report import tables
from bisect_trt.report import text as words
from bisect_trt.report.layout import Row, first_lines, text, unbroken
from bisect_trt.report.repeats import said_once

_MOST_SUSPECTS = 6


@dataclass(frozen=True)
class RowLimits:
    """The most items that each row may show. Warnings and the next step are never cut for room."""

    outputs: int
    covers: int
    filling: bool  # Whether to say how a sample was filled up to other shapes.
    notes: int


# From the roomiest to the tightest.
ROW_LIMITS = (
    RowLimits(outputs=5, covers=7, filling=True, notes=4),
    RowLimits(outputs=5, covers=7, filling=False, notes=4),
    RowLimits(outputs=3, covers=5, filling=False, notes=3),
    RowLimits(outputs=2, covers=4, filling=False, notes=2),
    RowLimits(outputs=1, covers=2, filling=False, notes=2),
)


def run_rows(findings: Findings, footer: str, limits: RowLimits, width: int) -> Iterator[Row]:
    """A row with no lines is not drawn."""
    yield from _what_was_compared(findings, limits, width)
    if findings.checklist_in_brief and not findings.fix:
        yield "Caller", [text(findings.checklist_in_brief)]
    yield "Layers", first_lines(findings.engine_layers, 2 * limits.notes, "engine_layers")
    warnings = [text(each, "yellow") for each in said_once(findings.warnings, "warnings")]
    yield "Warning", first_lines(warnings, 5, "warnings")
    yield "Note", first_lines(said_once(findings.notes, "notes"), limits.notes, "notes")
    if findings.next_step and not words.is_superseded(findings):
        yield "Next", [text(findings.next_step, "bold")]
    engine = filter(None, (findings.environment.get(key) for key in ("candidate", "gpu")))
    yield "Run", [text(", ".join((words.spent(findings.cost), *engine)), "dim")]
    if findings.outputs:
        yield "", [text(words.WHAT_THE_REFERENCE_IS, "dim")]
    if footer:
        yield "Saved", [unbroken(footer, "dim")]


def _what_was_compared(findings: Findings, limits: RowLimits, width: int) -> Iterator[Row]:
    if findings.outputs and not findings.findings:
        yield "Outputs", tables.errors([("", findings.outputs, "outputs")], limits.outputs, width)
    if findings.actual:
        yield "Actual", [text(findings.actual.summary)]
    if findings.suspects:
        yield "Suspects", [text(_suspects(findings))]
    if findings.findings:
        return
    yield "Covers", _covers(findings, limits)
    if findings.reach:
        yield "Reach", [text(words.reach(findings.reach))]


def _suspects(findings: Findings) -> str:
    names, unlisted = findings.suspects, findings.unlisted_suspects
    if len(names) <= _MOST_SUSPECTS:
        return ", ".join(names)
    count, where = f"{len(names) + unlisted:,} nodes", words.where("suspects")
    if unlisted:
        return f"{count}, from {names[0]} on: the first {len(names):,} are {where}"
    return f"{count}, from {names[0]} to {names[-1]}: all are {where}"


def _covers(findings: Findings, limits: RowLimits) -> list[Text]:
    """Inputs of the same sizes share a line."""
    by_sizes: dict[str, list[Covered]] = {}
    for each in findings.covered:
        by_sizes.setdefault(each.sizes, []).append(each)
    lines = []
    for sizes, group in by_sizes.items():
        line = text(f"{_labels(group)} ({sizes})")
        if limits.filling:
            for how in dict.fromkeys(how for each in group for how in each.filled):
                line.append(text(f"; {how}", "dim"))
        lines.append(line)
    lines = first_lines(lines, limits.covers, "covered")
    if not limits.filling and any(each.filled for each in findings.covered):
        lines.append(text(f"How those shapes were filled is {words.where('covered')}", "dim"))
    return lines


def _labels(group: list[Covered]) -> str:
    """Those that differ only after a comma are joined: `at max, copies and distinct rows`."""
    ends: dict[str, list[str]] = {}
    for each in group:
        start, _, end = each.label.partition(", ")
        ends.setdefault(start, [])
        if end:
            ends[start].append(end)
    return words.listing(
        f"{start}, {words.listing(own)}" if own else start for start, own in ends.items()
    )
