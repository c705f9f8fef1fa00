"""A sweep as a table, and as JUnit XML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.console import Console
from rich.text import Text

from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.report.layout import GAP, first_lines, labelled, print_lines, table, text
from bisect_trt.report.repeats import said_once
from bisect_trt.report.terminal import MOOD_STYLES, as_text
from bisect_trt.report.text import counted, mood, printable
from bisect_trt.sweep import gate
from bisect_trt.sweep.record import Entry, Sweep

JUNIT_MARK = '<testsuites name="bisect-trt"'
WARNINGS_TITLE = "Warnings of rows that pass"
_MOST_WARNINGS = 6  # The page has them all.
_SHORT = ("Verdict", "Change")
_NARROWEST_WHY = 30  # It is prose, and wraps well down to this.
_NOT_IN_XML = dict.fromkeys((0xFFFE, 0xFFFF))
_JUNIT_TAGS = {"fails": "failure", "unchecked": "error", "known": "skipped"}


def columns(entries: Sequence[Entry]) -> dict[str, Sequence[str]]:
    """Those that have anything in them."""
    every = {
        "Model": [entry.row.model for entry in entries],
        "With": [entry.row.title() for entry in entries],
        "Engine": list(map(_engine, entries)),
        "Verdict": [entry.label for entry in entries],
        "Change": [str(entry.change) for entry in entries],
        "Why": list(map(_why, entries)),
    }
    return {title: cells for title, cells in every.items() if any(cells)}


def tallies(sweep: Sweep) -> list[str]:
    counts: tuple[Counter[str], ...] = (
        Counter(entry.label for entry in sweep.entries),
        Counter(entry.change for entry in sweep.entries if entry.change),
    )
    return [", ".join(f"{n} {word}" for word, n in each.most_common()) for each in counts if each]


def warnings(sweep: Sweep) -> list[str]:
    """Those of the rows that pass, whose reports nobody opens. The commonest come first."""
    rows: dict[str, list[str]] = {}
    for entry in sweep.entries:
        if not (entry.passed and entry.findings):
            continue
        for warning in said_once(entry.findings.warnings, "entries"):
            rows.setdefault(warning, []).append(entry.row.model)
    ranked = sorted(rows, key=lambda warning: -len(rows[warning]))
    return [f"{listing(dict.fromkeys(rows[warning]))}: {warning}" for warning in ranked]


def draw(sweep: Sweep, console: Console) -> None:
    entries = sweep.entries
    lines = [text(line, "bold") for line in (gate.summary(sweep), *tallies(sweep))]
    if entries:
        lines += [Text(), *_table(entries, console.width)]
    if sweep.groups:
        lines += [Text(), text("Faults by pattern", "bold cyan")]
    for group in sweep.groups:
        models = listing(dict.fromkeys(entries[place].row.model for place in group.rows), 6)
        lines.append(text(f"{group.pattern} ({counted(len(group.rows), 'row')}): {models}"))
    if warned := warnings(sweep):
        lines += [Text(), text(WARNINGS_TITLE, "bold cyan")]
        lines += first_lines(warned, _MOST_WARNINGS, "entries")
    if sweep.missing:
        rows = listing((f"{row.model} {row.setting()}".strip() for row in sweep.missing), 6)
        lines += [Text(), text(f"In the earlier sweep, and not in this one: {rows}")]
    print_lines(console, [*lines, Text()], console.width)


def _table(entries: Sequence[Entry], width: int) -> list[Text]:
    """If the columns do not fit, all but the short ones go one below another, in the last."""
    cells = {title: list(map(text, column)) for title, column in columns(entries).items()}
    for cell, entry in zip(cells["Verdict"], entries, strict=True):
        cell.stylize(MOOD_STYLES[mood(entry.label)])
    widths = {t: max(len(t), *(cell.cell_len for cell in c)) for t, c in cells.items()}
    widths["Why"] = min(widths.get("Why", 0), _NARROWEST_WHY)
    last_title = list(cells)[-1]
    stacked = [last_title]
    if sum(widths.values()) + GAP * (len(cells) - 1) > width:
        last_title, stacked = "Model", [title for title in cells if title not in _SHORT]
        for cell in cells.get("Engine", ()):
            cell.stylize("dim")
    beside = [title for title in cells if title not in stacked]

    header = [text(title, "bold cyan") for title in beside]
    starts = table([header, *zip(*(cells[title] for title in beside), strict=True)])
    ends = [[text(last_title, "bold cyan")], *zip(*(cells[t] for t in stacked), strict=True)]
    indent = max(start.cell_len for start in starts) + GAP
    lines = []
    for start, end in zip(starts, ends, strict=True):
        lines += labelled(start, filter(None, end), indent, width) or [start]
    return lines


def junit(sweep: Sweep) -> bytes:
    """It has a failure just when the exit status is 1, and otherwise an error just when it is 3."""
    standings = [gate.standing(entry, sweep) for entry in sweep.entries]
    interruptions = 0 if sweep.complete else 1  # That counts as one more test, with an error.
    counts = {
        "tests": len(standings) + interruptions,
        "failures": standings.count("fails"),
        "errors": standings.count("unchecked") + interruptions,
    }
    attributes = {"name": "bisect-trt", **{key: str(count) for key, count in counts.items()}}
    root = Element("testsuites", attributes)
    suite = SubElement(root, "testsuite", attributes, skipped=str(standings.count("known")))
    suite.extend(map(_case, sweep.entries, standings))
    if not sweep.complete:
        fault = SubElement(suite, "testcase", classname="sweep", name="ran to its end")
        SubElement(fault, "error", message="The sweep was interrupted.")
    return tostring(root, "utf-8", xml_declaration=True)


def _case(entry: Entry, standing: gate.Standing) -> Element:
    row, found = entry.row, entry.findings
    name = " ".join(filter(None, (row.title(), row.python))) or "as given"
    case = Element("testcase", classname=_safe(row.model), name=_safe(name))
    case.set("time", str(found.cost.seconds if found else 0))
    if standing != "passes":
        lead = ""
        if standing == "known":
            lead = "A known fault: "
        elif standing == "unchecked" and entry.faulty:
            lead = "A known fault, and the search was cut short: "
        kind = {} if standing == "known" else {"type": str(entry.verdict)}
        said = SubElement(case, _JUNIT_TAGS[standing], kind, message=_safe(lead + entry.summary))
    elif row.build_only:
        said = SubElement(case, "system-out")
    else:
        return case
    said.text = as_text(found).translate(_NOT_IN_XML) if found else None
    return case


def _why(entry: Entry) -> str:
    reasons = list(entry.patterns)
    if entry.faulty and entry.findings is not None and not entry.findings.complete:
        reasons.append("the search was cut short")
    if not reasons and not entry.passed:
        return entry.summary
    return "; ".join(reasons)


def _engine(entry: Entry) -> str:
    return entry.findings.environment.get("candidate", "") if entry.findings else entry.row.python


def _safe(text: str) -> str:
    return printable(text).translate(_NOT_IN_XML)
