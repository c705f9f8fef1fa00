"""The report in the terminal: any fix, the verdict, each finding, and then the run as a whole."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from bisect_trt.core.findings import Finding, Findings
from bisect_trt.report import text as words
from bisect_trt.report.conversion import conversion_rows
from bisect_trt.report.finding_rows import Detail, finding_rows, rows_once_fixed
from bisect_trt.report.fix_rows import fix_rows
from bisect_trt.report.layout import (
    LABEL_WIDTH,
    first_lines,
    grid,
    print_lines,
    text,
    unbroken,
    wrapped,
)
from bisect_trt.report.quantisation import quantisation_rows
from bisect_trt.report.repeats import next_steps
from bisect_trt.report.run_rows import ROW_LIMITS, run_rows

MOOD_STYLES = {"good": "green", "bad": "red", "unsure": "yellow"}
_WIDEST = 110
_SCREEN_LINES = 24
_FINDINGS_WITH_ROWS = 4  # The rest get a line each.
_PASTED_WHOLE = ("Model", "Beside", "Flags", "Or", "Exclude")  # Rows that are never wrapped.


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if hasattr(console.file, "reconfigure"):
        console.file.reconfigure(errors="backslashreplace")
    return console


def draw(findings: Findings, console: Console, footer: str = "") -> None:
    width = min(console.width, _WIDEST)
    print_lines(console, _report(findings, footer, width), width)


def as_text(findings: Findings) -> str:
    lines = (piece for line in _report(findings, "", _WIDEST) for piece in wrapped(line, _WIDEST))
    return "\n".join(line.plain for line in lines)


def _report(findings: Findings, footer: str, width: int) -> list[Text]:
    """The outcome of the command that was typed comes first. A blank line parts the blocks."""
    blocks = []
    if fix := findings.fix:
        blocks.append([_headline(fix.status, fix.summary)])
        blocks.append(_plain_rows(fix_rows(fix, findings), 10, "fix", width))
        if words.diagnosis_adds_to_fix(findings):
            title = text(f"{words.BEFORE_THE_FIX}:", "dim")
            blocks.append([title, _headline(findings.label, findings.summary)])
    else:
        blocks.append([_headline(findings.label, findings.summary)])
    blocks += _findings(findings, width)
    if findings.conversion and not (fix and fix.conversion):
        rows = conversion_rows(findings.conversion, findings.summary)
        blocks.append(_plain_rows(rows, 4, "conversion", width))
    if findings.quantisation:
        rows = quantisation_rows(findings.quantisation, most_characters=600, most_ranked=3)
        blocks.append(_plain_rows(rows, 4, "quantisation", width))

    lines = [line for block in blocks if block for line in (*block, Text())]
    for limits in ROW_LIMITS:
        run = grid(run_rows(findings, footer, limits, width - LABEL_WIDTH), width)
        # Rows are cut to fit one screen only if the report is just a headline and these rows.
        if len(blocks) > 1 or len(wrapped(lines[0], width)) + 1 + len(run) <= _SCREEN_LINES:
            break
    return lines + run


def _plain_rows(
    rows: Iterable[tuple[str, Sequence[str]]], most: int, key: str, width: int
) -> list[Text]:
    """Each row has at most `most` lines, and the rest are under `key` in the JSON."""
    shown = []
    for label, lines in rows:
        make = unbroken if label in _PASTED_WHOLE else text
        shown.append((label, first_lines([make(line) for line in lines], most, key)))
    return grid(shown, width)


def _findings(findings: Findings, width: int) -> list[list[Text]]:
    found, fix = findings.findings, findings.fix
    detail = {1: Detail.FULL, 2: Detail.MEDIUM}.get(len(found), Detail.BRIEF)
    steps = next_steps([finding.next_step for finding in found[:_FINDINGS_WITH_ROWS]])
    blocks = []
    for position, (finding, step) in enumerate(zip(found, steps, strict=False), 1):
        if fix and (fix.status == "fixed" or fix.path):
            rows = list(rows_once_fixed(finding, width - LABEL_WIDTH))
        else:
            rows = list(finding_rows(finding, detail, width - LABEL_WIDTH))
            if step and not words.is_superseded(findings):
                rows.append(("Next", [text(step, "bold")]))
        title = [text(f"{position}. {finding.summary}", "bold")] if len(found) > 1 else []
        blocks.append(title + grid(rows, width))
    if rest := found[_FINDINGS_WITH_ROWS:]:
        numbered = enumerate(rest, _FINDINGS_WITH_ROWS + 1)
        blocks.append([_one_line(position, finding) for position, finding in numbered])
    if len(found) > 1:
        whole = f"For each fault in full, add --html FILE, or look {words.where('findings')}."
        blocks.append([text(whole, "dim")])
    return blocks


def _headline(verdict: str, summary: str) -> Text:
    style = f"bold {MOOD_STYLES[words.mood(verdict)]}"
    return Text.assemble((verdict.upper() + "  ", style), text(summary, "bold"))


def _one_line(position: int, finding: Finding) -> Text:
    about = words.standing(finding)
    if not finding.proven and finding.evidence:
        about += f": {words.proof(finding)[0].detail}"
    if finding.nodes and (origin := words.origin(finding.nodes[0])):
        about += f"; in {origin}"
    return Text.assemble(text(f"{position}. {finding.summary}", "bold"), text(f" ({about})"))
