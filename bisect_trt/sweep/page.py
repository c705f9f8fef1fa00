"""A sweep as an HTML page, with each row's report in a folder beside it."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote
from xml.etree.ElementTree import Element

from bisect_trt.engines.keys import digest_of
from bisect_trt.errors import InputError
from bisect_trt.report.files import is_free_or_ours, write_html
from bisect_trt.report.html.markup import Child, table, tag
from bisect_trt.report.html.page import GENERATOR, document
from bisect_trt.report.netron import PRODUCER
from bisect_trt.report.terminal import as_text
from bisect_trt.report.text import counted, mood
from bisect_trt.sweep import gate, reports
from bisect_trt.sweep.plan import Row
from bisect_trt.sweep.record import Entry, Sweep
from bisect_trt.system.destinations import check_writable, is_stream, refusing, write_whole

_STYLE = """main { max-width: 1280px; } a { color: var(--good); } td { padding-block: 5px; }
td .verdict { margin: 0; } pre { overflow-x: auto; font-size: 13px; }"""
_HEADLINES = {0: ("PASSES", "good"), 1: ("FAILS", "bad"), 3: ("INCONCLUSIVE", "unsure")}
_WORST_FIRST = ("fails", "unchecked", "known", "passes")
_MARKS = {".html": GENERATOR, ".neighbourhood.onnx": PRODUCER}  # A row's files, by their endings.
_ROW_FILE = re.compile(r"[\w-]+-[0-9a-f]{12}(\.html|\.neighbourhood\.onnx)", re.ASCII)


def folder_of(path: Path) -> Path:
    return path.parent / f"{path.name.removesuffix('.html')}.reports"


def check_paths(path: Path, rows: Sequence[Row]) -> None:
    """A link under a name of our choosing counts as taken."""
    check_writable(path, "--html")
    if not is_free_or_ours(path, GENERATOR):
        raise _taken(path)
    if is_stream(path):
        return  # Nothing is made beside a stream.
    folder = folder_of(path)
    with refusing(folder, "--html"):
        if folder.is_symlink() or (folder.exists() and not folder.is_dir()):
            raise _taken(folder)
        check_writable(folder / path.name if folder.exists() else folder, "--html")
        for file in (folder / f"{_stem(row)}{ending}" for row in rows for ending in _MARKS):
            if os.path.lexists(file) and not _is_ours(file):
                raise _taken(file)


def write(sweep: Sweep, path: Path) -> None:
    reported = {entry.row: entry.findings for entry in sweep.entries if entry.findings}
    check_paths(path, list(reported))
    if is_stream(path):
        write_whole(path, render(sweep, {}).encode())
        return
    folder, written, links = folder_of(path), set(), {}
    for row, found in reported.items():
        folder.mkdir(exist_ok=True)
        written.update(write_html(found, folder / f"{_stem(row)}.html"))
        links[row] = f"{quote(os.fsencode(folder.name))}/{_stem(row)}.html"
    write_whole(path, render(sweep, links).encode())
    for file in set(folder.iterdir() if folder.exists() else ()) - written:
        if _is_ours(file):  # It is about a row of an earlier sweep.
            file.unlink()


def render(sweep: Sweep, links: Mapping[Row, str]) -> str:
    """The report of a row that has no link is in the page itself, as text."""
    title = f"a sweep of {counted(len(sweep.entries), 'row')}"
    return document(title, _sections(sweep, links), _STYLE)


def _sections(sweep: Sweep, links: Mapping[Row, str]) -> Iterator[Child]:
    def model(entry: Entry) -> Element:
        link = links.get(entry.row)
        return tag("a", entry.row.model, href=link) if link else tag("span", entry.row.model)

    word, colour = _HEADLINES[gate.exit_status(sweep)]
    stopped = "" if sweep.complete else " The sweep did not run to its end."
    yield tag("h1", tag("span", word, class_=f"verdict {colour}"), gate.summary(sweep), stopped)
    yield tag("p", " · ".join(reports.tallies(sweep)), class_="quiet")

    entries = sorted(sweep.entries, key=lambda e: _WORST_FIRST.index(gate.standing(e, sweep)))
    columns: dict[str, Sequence[Child]] = {**reports.columns(entries)}
    columns["Model"] = list(map(model, entries))
    columns["Verdict"] = [tag("span", e.label, class_=f"verdict {mood(e.label)}") for e in entries]
    columns["Why"] = [_why(entry, linked=entry.row in links) for entry in entries]
    yield table(columns, zip(*columns.values(), strict=True))

    if sweep.groups:
        yield tag("h2", "Faults by pattern")
    for group in sweep.groups:
        members = (sweep.entries[place] for place in group.rows)
        yield tag("h3", f"{group.pattern} ({counted(len(group.rows), 'row')})")
        yield tag("ul", *(tag("li", model(e), f" {e.row.title()}") for e in members))
    if warned := reports.warnings(sweep):
        yield tag("h2", reports.WARNINGS_TITLE)
        yield tag("ul", *(tag("li", line) for line in warned))
    if sweep.missing:
        yield tag("h2", "In the earlier sweep, and not in this one")
        yield tag("ul", *(tag("li", f"{row.model} {row.title()}") for row in sweep.missing))


def _why(entry: Entry, *, linked: bool) -> Element:
    if linked or entry.findings is None:
        return tag("div", entry.summary)
    report = tag("pre")
    report.text = as_text(entry.findings)  # Printable already, and `tag` would escape its lines.
    return tag("details", tag("summary", entry.summary), report)


def _stem(row: Row) -> str:
    """The same in every sweep, so that a link to a row's report lasts."""
    name = re.sub(r"\W+", "-", row.model.removesuffix(".onnx"), flags=re.ASCII)[-60:].strip("-")
    return f"{name or 'model'}-{digest_of(dataclasses.astuple(row))[:12]}"


def _is_ours(file: Path) -> bool:
    named = _ROW_FILE.fullmatch(file.name)
    plain = not file.is_symlink() and file.is_file() and not is_stream(file)
    return bool(named and plain and is_free_or_ours(file, _MARKS[named[1]]))


def _taken(path: Path) -> InputError:
    return InputError(
        f"{path} exists and is no report of ours, so it will not be replaced.",
        "Give --html another name.",
    )
