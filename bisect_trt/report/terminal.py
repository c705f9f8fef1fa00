"""The report in the terminal: the verdict, each finding, any fix, and then the run as a whole."""

from __future__ import annotations

import io

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bisect_trt.findings import Finding, Findings
from bisect_trt.report import text as words
from bisect_trt.report.cells import LABEL_WIDTH, first_lines, grid, text
from bisect_trt.report.console import TrimmingConsole
from bisect_trt.report.conversion import conversion_rows
from bisect_trt.report.finding_rows import finding_rows
from bisect_trt.report.fix_rows import fix_rows
from bisect_trt.report.quantisation import quantisation_rows
from bisect_trt.report.run_rows import ROOMS, run_rows

MOOD_STYLES = {"good": "green", "bad": "red", "unsure": "yellow"}
_WIDEST = 110
_SCREEN_LINES = 24
_FULL_FINDINGS = 2
_BRIEF_FINDINGS = 4  # The rest get a line each.
_ONCE_FIXED = ("Kind", "Node", "Nodes", "Shapes")


def make_console(stderr: bool = False) -> Console:
    console = TrimmingConsole(stderr=stderr, highlight=False, markup=False, emoji=False)
    if hasattr(console.file, "reconfigure"):
        console.file.reconfigure(errors="backslashreplace")
    return console


def draw(findings: Findings, console: Console, footer: str = "") -> None:
    width = min(console.width, _WIDEST)
    parts = [_headline(findings.label, findings.summary), *_findings(findings, width)]
    if findings.conversion and not (findings.fix and findings.fix.conversion):
        rows = conversion_rows(findings.conversion, findings.summary)
        parts += [Text(), grid((k, first_lines(v, 4, "conversion")) for k, v in rows)]
    if findings.quantisation:
        rows = quantisation_rows(findings.quantisation, most_characters=600, most_ranked=3)
        parts += [Text(), grid((k, first_lines(v, 4, "quantisation")) for k, v in rows)]
    if fix := findings.fix:
        fixed = grid((k, first_lines(v, 10, "fix")) for k, v in fix_rows(fix, findings))
        parts = [] if words.leads_with_fix(findings) else [*parts, Text()]
        parts += [_headline(fix.status, fix.summary), fixed]

    def height(part: Text | Table) -> int:
        return len(console.render_lines(part, console.options.update(width=width), pad=False))

    # With nothing but the run to tell of, its rows give way until the report fits one screen.
    rooms = ROOMS if len(parts) == 1 else ROOMS[:1]
    left = _SCREEN_LINES - height(parts[0]) - 1
    tables = [grid(run_rows(findings, footer, room)) for room in rooms]
    for part in (*parts, Text(), next((t for t in tables if height(t) <= left), tables[-1])):
        console.print(part, width=width)


def as_text(findings: Findings) -> str:
    file = io.StringIO()
    draw(
        findings, TrimmingConsole(file=file, width=_WIDEST, color_system=None, force_jupyter=False)
    )
    return file.getvalue().removesuffix("\n")


def _findings(findings: Findings, width: int) -> list[Text | Table]:
    found, parts = findings.findings, list[Text | Table]()
    several, brief = len(found) > 1, len(found) > _FULL_FINDINGS
    for position, finding in enumerate(found[:_BRIEF_FINDINGS], 1):
        parts += [Text(), *[text(f"{position}. {finding.summary}", "bold")] * several]
        rows = finding_rows(finding, several, brief, width - LABEL_WIDTH)
        if findings.fix and (findings.fix.status == "fixed" or findings.fix.path):
            kept = (*_ONCE_FIXED, *["Proof"] * (not finding.proven))
            rows = (row for row in rows if row[0] in kept)
        elif words.is_superseded(findings):
            rows = (row for row in rows if row[0] != "Next")
        parts.append(grid(rows))
    if rest := found[_BRIEF_FINDINGS:]:
        parts += [Text(), *(_one_line(*pair) for pair in enumerate(rest, _BRIEF_FINDINGS + 1))]
    if several:
        whole = f"These are in brief. Each is in full with --html, and {words.where('findings')}."
        parts += [Text(), text(whole, "dim")]
    return parts


def _headline(verdict: str, summary: str) -> Text:
    style = f"bold {MOOD_STYLES[words.mood(verdict)]}"
    return Text.assemble((verdict.upper() + "  ", style), text(summary, "bold"))


def _one_line(position: int, finding: Finding) -> Text:
    origin = words.origin(finding.nodes[0]) if finding.nodes else ""
    lacks = "" if finding.proven else f": {words.proof(finding)[0].detail}"
    about = "; ".join(filter(None, (words.standing(finding) + lacks, origin and f"in {origin}")))
    return Text.assemble(text(f"{position}. {finding.summary}", "bold"), text(f" ({about})"))
