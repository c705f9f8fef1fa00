"""The terminal's rows for a run as a whole, in as much detail as there is room for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text

from bisect_trt.findings import Covered, Findings
from bisect_trt.report import cells
from bisect_trt.report import text as words
from bisect_trt.report.cells import Row, first_lines, lines, text

_MOST_SUSPECTS = 6


@dataclass(frozen=True)
class Room:
    """The most items of each row. Warnings and the next step never give way."""

    outputs: int
    covers: int
    filling: bool  # Whether to say how each input was stretched.
    notes: int


ROOMS = (
    Room(outputs=5, covers=7, filling=True, notes=4),
    Room(outputs=5, covers=7, filling=False, notes=4),
    Room(outputs=3, covers=5, filling=False, notes=3),
    Room(outputs=2, covers=4, filling=False, notes=2),
    Room(outputs=1, covers=2, filling=False, notes=2),
)


def run_rows(findings: Findings, footer: str, room: Room) -> Iterator[Row]:
    if findings.outputs and not findings.findings:
        yield "Outputs", cells.errors([("", findings.outputs, "outputs")], room.outputs)
    if actual := findings.actual:
        yield "Actual", text(actual.summary)
    if findings.suspects:
        yield "Suspects", text(_suspects(findings))
    if findings.covers and not findings.findings:
        yield "Covers", _covers(findings, room)
    if findings.reach and not findings.findings:
        yield "Reach", text(words.reach(findings.reach))
    if findings.checklist and not findings.fix:
        brief = [findings.checklist_in_brief] * bool(findings.checklist_in_brief)
        yield "Caller", first_lines(brief or findings.checklist, room.notes, "checklist")
    if findings.engine_layers:
        yield "Layers", first_lines(findings.engine_layers, 2 * room.notes, "engine_layers")
    if findings.warnings:
        yield "Warning", first_lines([text(w, "yellow") for w in findings.warnings], 5, "warnings")
    if findings.notes:
        yield "Note", first_lines(findings.notes, room.notes, "notes")
    if findings.next_step and not findings.fix:
        yield "Next", text(findings.next_step, "bold")
    cost, environment = findings.cost, findings.environment
    where = filter(None, (environment.get("candidate"), environment.get("gpu")))
    yield "Run", text(", ".join((words.spent(cost), *where)), "dim")
    if footer:
        yield "Saved", text(footer, "dim")


def _suspects(findings: Findings) -> str:
    names, unlisted = findings.suspects, findings.unlisted_suspects
    if len(names) <= _MOST_SUSPECTS:
        return ", ".join(names)
    span = f"from {names[0]} on" if unlisted else f"{names[0]} to {names[-1]}"
    listed = f"the first {len(names):,} " * bool(unlisted)
    return f"{len(names) + unlisted:,} nodes, {span}: {listed}{words.where('suspects')}"


def _covers(findings: Findings, room: Room) -> Text:
    """Inputs of the same sizes share a line."""
    if not findings.covered:  # Saved by an earlier release.
        return first_lines(findings.covers, room.covers, "covers")
    alike: dict[str, list[Covered]] = {}
    for each in findings.covered:
        alike.setdefault(each.sizes, []).append(each)
    shown = []
    for sizes, group in alike.items():
        filled = dict.fromkeys(how for each in group for how in each.filled if room.filling)
        filling = text("".join(f"; {how}" for how in filled), "dim")
        shown.append(text(f"{_labels(group)} ({sizes})") + filling)
    untold = not room.filling and any(each.filled for each in findings.covered)
    how = text(f"How the sample was stretched is {words.where('covered')}", "dim")
    return lines([first_lines(shown, room.covers, "covered"), *[how] * untold])


def _labels(group: list[Covered]) -> str:
    """Those that differ only after a comma are joined: `at max, copies and distinct rows`."""
    ends: dict[str, list[str]] = {}
    for start, _, end in (each.label.partition(", ") for each in group):
        ends.setdefault(start, []).extend([end] * bool(end))
    return words.listing(", ".join(filter(None, (s, words.listing(e)))) for s, e in ends.items())
