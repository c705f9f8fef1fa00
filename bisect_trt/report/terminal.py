"""The one-screen report. Everything goes through `Text`, so no name is read as markup."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from bisect_trt.findings import Finding, Findings, Fusion, Measurement, NodeInfo, has_evidence
from bisect_trt.report import text as words
from bisect_trt.report.quantisation import quantisation_rows
from bisect_trt.report.text import error_of, fix_rows, number, printable, type_of

MOOD_STYLES = {"good": "green", "bad": "red", "unsure": "yellow"}
_STATE_STYLES = {"right": "green", "unjudged": "yellow"}
_WIDEST = 110
_FULL_FINDINGS = 2
_BRIEF_FINDINGS = 4  # The rest get a line each.
Row = tuple[str, RenderableType]


def make_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if hasattr(console.file, "reconfigure"):
        console.file.reconfigure(errors="backslashreplace")
    return console


def draw(findings: Findings, console: Console, footer: str = "") -> None:
    width = min(console.width, _WIDEST)
    console.print(_headline(findings.verdict, findings.summary), width=width)
    several = len(findings.findings) > 1
    for position, finding in enumerate(findings.findings[:_BRIEF_FINDINGS], 1):
        console.print()
        if several:
            console.print(_text(f"{position}. {finding.summary}", "bold"), width=width)
        brief = len(findings.findings) > _FULL_FINDINGS
        rows = _finding(finding, several, brief)
        if findings.fix and findings.fix.status == "fixed":
            rows = (row for row in rows if row[0] in ("Kind", "Node", "Nodes", "Shapes"))
        elif words.is_superseded(findings):
            rows = (row for row in rows if row[0] != "Next")
        console.print(_grid(rows), width=width)
    if rest := findings.findings[_BRIEF_FINDINGS:]:
        console.print()
        for position, finding in enumerate(rest, _BRIEF_FINDINGS + 1):
            console.print(_one_line(position, finding), width=width)
    if findings.quantisation:
        console.print()
        shown = quantisation_rows(findings.quantisation, most_characters=600)
        console.print(_grid((label, _lines(lines, 4)) for label, lines in shown), width=width)
    if fix := findings.fix:
        console.print()
        console.print(_headline(fix.status, fix.summary), width=width)
        rows = ((label, _lines(lines, 10)) for label, lines in fix_rows(fix, findings))
        console.print(_grid(rows), width=width)
    console.print()
    console.print(_grid(_overall(findings, footer)), width=width)


def as_text(findings: Findings) -> str:
    file = io.StringIO()
    draw(findings, Console(file=file, width=_WIDEST, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def _headline(verdict: str, summary: str) -> Text:
    style = f"bold {MOOD_STYLES[words.mood(verdict)]}"
    return Text.assemble((verdict.upper() + "  ", style), _text(summary, "bold"))


def _one_line(position: int, finding: Finding) -> Text:
    origin = words.origin(finding.nodes[0]) if finding.nodes else ""
    about = "; ".join(filter(None, (words.standing(finding), origin and f"in {origin}")))
    return Text.assemble(_text(f"{position}. {finding.summary}", "bold"), _text(f" ({about})"))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def _lines(lines: Sequence[str | Text], most: int) -> Text:
    shown = [line if isinstance(line, Text) else _text(line) for line in lines]
    if len(shown) > most:
        shown = [*shown[: most - 1], _text(f"and {len(shown) - most + 1} more, in the JSON", "dim")]
    return Text("\n", overflow="fold").join(shown)


def _grid(rows: Iterator[Row]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="bold cyan", width=8, no_wrap=True)
    grid.add_column(overflow="fold")
    for label, content in rows:
        grid.add_row(label, content)
    return grid


def _finding(finding: Finding, several: bool, brief: bool) -> Iterator[Row]:
    yield "Kind", _text(words.standing(finding))
    if finding.nodes:
        yield "Node" + "s" * (len(finding.nodes) > 1), _nodes(finding.nodes)
    if finding.message and finding.kind in ("unsupported", "model", "tactic"):
        yield "Error", _text(finding.message[:320])
    if finding.output_errors and not brief:
        yield (
            "Error",
            _errors(finding.input_errors[:3], finding.output_errors[:3], _was_cut(finding)),
        )
    if finding.worst_elements and not brief:
        yield "Worst", _worst(finding, 1 if several else 3)
    if len(finding.path) > 1 and not several:
        steps = (f"{step.tensor} ({error_of(step)})" for step in _ends(finding.path))
        yield "Path", _text(" > ".join(steps))
    if finding.fusion and not several and (len(finding.nodes) > 1 or len(finding.fusion) > 1):
        yield "Fusion", _fusion(finding.fusion, {node.name for node in finding.nodes})
    for label, lines in words.circumstances(finding):
        yield label, _lines(lines, 1)
    if finding.evidence and not (several and finding.proven):
        marks = {True: ("yes ", "green"), False: ("no  ", "yellow")}
        yield (
            "Proof",
            _lines([Text.assemble(marks[e.holds], _text(e.detail)) for e in finding.evidence], 6),
        )
    if finding.versions:
        yield "Versions", _lines(words.versions(finding), 8)
    if finding.remarks and not brief:
        yield "Also", _lines(finding.remarks, 3)
    yield "Next", _text(finding.next_step, "bold")


def _was_cut(finding: Finding) -> bool:
    """If not, its errors are those of the whole model's tensors, on inputs that nobody gave."""
    return bool(finding.input_errors) or has_evidence(finding, "cut_fails")


def _ends(path: Sequence[Measurement]) -> Sequence[Measurement]:
    """Long names leave room for the first step and the last only."""
    return path if sum(len(step.tensor) for step in path) < 100 else (path[0], path[-1])


def _nodes(nodes: Sequence[NodeInfo]) -> Text:
    lines = []
    for node in nodes if len(nodes) <= 4 else nodes[:1]:
        line = Text.assemble(_text(node.name, "bold"), "  ", _text(words.operator(node)))
        if len(nodes) > 1:
            line.append(_text(f"  > {', '.join(map(type_of, node.outputs))}", "dim"))
            line.truncate(2 * 70, overflow="ellipsis")
        lines.append(line)
    first = nodes[0]
    if len(nodes) == 1:
        shapes = (", ".join(map(type_of, group[:5])) for group in (first.inputs, first.outputs))
        lines.append(_text(" > ".join(shapes)))
    elif len(nodes) > 4:
        rest = ", ".join(node.name for node in nodes[1:])
        lines.append(
            _text(rest if len(rest) < 200 else f"and {len(nodes) - 1} more, to {nodes[-1].name}")
        )
    origins = [_text(f"in {o}", "dim") for o in dict.fromkeys(map(words.origin, nodes)) if o]
    return Text("\n", overflow="fold").join([*lines, *([_lines(origins, 4)] if origins else [])])


def _errors(
    inputs: Sequence[Measurement], outputs: Sequence[Measurement], roles: bool = True
) -> Table:
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    table.add_column("tensor", overflow="fold")
    for title in ("error", "noise", ""):
        table.add_column(title, no_wrap=True)
    if roles and not inputs:
        table.add_row("in  (given the reference's values)", "0", "", Text("right", "green"))
    for role, group in (("in  ", inputs), ("out ", outputs)):
        for found in group:
            state = words.state_of(found)
            table.add_row(
                _text(role * roles + found.tensor),
                error_of(found),
                "" if found.noise is None else number(found.noise),
                _text(state, _STATE_STYLES.get(state, "bold red")),
            )
    return table


def _worst(finding: Finding, most: int) -> Text:
    lines = [
        f"{list(element.index)} expected {element.expected}, got {element.actual}"
        for element in finding.worst_elements[:most]
    ]
    if (count := finding.wrong_elements) is not None:
        lines[-1] += f"  ({count:,} wrong element{'s' * (count != 1)})"
    return _lines(lines, most)


def _fusion(engines: Sequence[Fusion], culprits: set[str]) -> Table:
    """Side by side, one engine layer to a row."""
    table = Table(box=None, padding=(0, 2, 0, 0), pad_edge=False, header_style="dim")
    for engine in engines:
        table.add_column(_text(engine.title), overflow="fold")

    def cell(layer: tuple[str, ...] | None) -> Text:
        if layer is None:
            return Text()
        shown = (
            sorted(layer, key=lambda name: name not in culprits)[:4] if len(layer) > 5 else layer
        )
        names = [_text(name, "bold" if name in culprits else "") for name in shown]
        more = [Text(f"{len(layer) - len(shown)} more")] * (len(layer) > len(shown))
        return Text.assemble("[", Text(" + ").join(names + more), "]")

    for row in itertools.islice(itertools.zip_longest(*(engine.layers for engine in engines)), 5):
        table.add_row(*map(cell, row))
    return table


def _overall(findings: Findings, footer: str) -> Iterator[Row]:
    if findings.outputs and not findings.findings:
        worst = sorted(findings.outputs, key=lambda m: (m.state == "right", -(m.error or 0)))
        yield "Outputs", _errors((), worst[:6], roles=False)
    if actual := findings.actual:
        yield "Actual", _text(actual.summary)
    if findings.suspects:
        names, count = findings.suspects, len(findings.suspects)
        yield (
            "Suspects",
            _text(", ".join(names) if count <= 6 else f"{count} nodes, {names[0]} to {names[-1]}"),
        )
    if findings.covers and not findings.findings:
        yield "Covers", _lines(findings.covers, 7)
    if findings.reach and not findings.findings:
        yield "Reach", _text(words.reach(findings.reach))
    if findings.checklist and not findings.fix:
        yield "Caller", _lines(findings.checklist, 6)
    if findings.engine_layers:
        yield "Layers", _lines(findings.engine_layers, 8)
    if findings.warnings:
        yield "Warning", _lines([_text(text, "yellow") for text in findings.warnings], 5)
    if findings.notes:
        yield "Note", _lines(findings.notes, 4)
    if findings.next_step and not findings.fix:
        yield "Next", _text(findings.next_step, "bold")
    cost, environment = findings.cost, findings.environment
    where = filter(None, (environment.get("candidate"), environment.get("gpu")))
    yield "Run", _text(", ".join((words.spent(cost), *where)), "dim")
    if footer:
        yield "Saved", _text(footer, "dim")
