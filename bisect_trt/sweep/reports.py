"""A sweep as a table, and as JUnit XML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.report.terminal import MOOD_STYLES, as_text
from bisect_trt.report.text import mood, printable
from bisect_trt.sweep.record import Entry, Sweep

JUNIT_MARK = '<testsuites name="bisect-trt"'
_NOT_IN_XML = dict.fromkeys((0xFFFE, 0xFFFF))


def draw(sweep: Sweep, console: Console) -> None:
    entries = sweep.entries
    columns: dict[str, Sequence[str]] = {
        "Model": [entry.row.model for entry in entries],
        "With": [entry.row.setting() for entry in entries],
        "Engine": list(map(_engine, entries)),
        "Verdict": [entry.verdict for entry in entries],
        "Change": [entry.change for entry in entries],
        "Why": ["; ".join(e.patterns) or e.summary * (e.verdict != "agree") for e in entries],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    table = Table(box=None, header_style="bold cyan", pad_edge=False)
    for title in columns:
        table.add_column(title, overflow="fold", no_wrap=title in ("Verdict", "Change"))
    for place, entry in enumerate(entries):
        style = {"Verdict": MOOD_STYLES[mood(entry.verdict)]}
        table.add_row(*(Text(printable(c[place]), style.get(t, "")) for t, c in columns.items()))
    console.print(table)

    if sweep.groups:
        console.print(Text("\nFaults by pattern", "bold cyan"))
    for group in sweep.groups:
        models = listing(dict.fromkeys(entries[place].row.model for place in group.rows), 6)
        count = f"{len(group.rows)} row{'s' * (len(group.rows) != 1)}"
        console.print(Text(printable(f"{group.pattern} ({count}): {models}")))
    tallies: tuple[Counter[str], ...] = (
        Counter(e.verdict for e in entries),
        Counter(e.change for e in entries if e.change),
    )
    console.print()
    for tally in filter(None, tallies):
        console.print(Text(", ".join(f"{n} {word}" for word, n in tally.most_common()), "bold"))


def junit(sweep: Sweep) -> bytes:
    """A fault is a failure. A row with no verdict is an error, and so never counts as passed."""
    entries = sweep.entries
    failures = sum(entry.faulty for entry in entries)
    errors = sum(entry.verdict != "agree" for entry in entries) - failures + (not sweep.complete)
    counts = {"tests": len(entries) + (not sweep.complete), "failures": failures, "errors": errors}
    attributes = {"name": "bisect-trt", **{key: str(count) for key, count in counts.items()}}
    root = Element("testsuites", attributes)
    suite = SubElement(root, "testsuite", attributes)
    for entry in entries:
        row, found = entry.row, entry.findings
        name = " ".join(filter(None, (row.setting(), row.python))) or "as given"
        fault = SubElement(suite, "testcase", classname=_safe(row.model), name=_safe(name))
        fault.set("time", str(found.cost.seconds if found else 0))
        if entry.verdict != "agree":
            kind = "failure" if entry.faulty else "error"
            problem = SubElement(fault, kind, type=entry.verdict, message=_safe(entry.summary))
            problem.text = as_text(found).translate(_NOT_IN_XML) if found else None
    if not sweep.complete:
        fault = SubElement(suite, "testcase", classname="sweep", name="ran to its end")
        SubElement(fault, "error", message="The sweep was interrupted.")
    return tostring(root, "utf-8", xml_declaration=True)


def _engine(entry: Entry) -> str:
    return entry.findings.environment.get("candidate", "") if entry.findings else entry.row.python


def _safe(text: str) -> str:
    return printable(text).translate(_NOT_IN_XML)
