"""`bisect-trt show`: draw saved findings, or a saved sweep, again."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from bisect_trt.cli.help import add_command
from bisect_trt.system.limits import MAX_JSON_BYTES

_HTML = "also write an HTML report with pictures, and beside it a small model to open in Netron"
_EXAMPLES = {
    "Print a saved report again": "show model.findings.json",
    "Make an HTML page of it": "show model.findings.json --html report.html",
}


def add_result_flags(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """For `run` and `fix`. Returns the function that adds more to their group."""
    add = parser.add_argument_group("results").add_argument
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="where to save the findings (default: MODEL.findings.json, or a numbered name if that "
        "exists)",
    )
    add("--html", type=Path, metavar="FILE", help=_HTML)
    return add


def register(commands: argparse._SubParsersAction) -> None:
    parser = add_command(
        commands,
        "show",
        usage="FILE [--html FILE]",
        summary="print a saved report again, with no GPU and no model",
        description="Prints the report of an earlier run or sweep, from the JSON that it saved.",
        examples=_EXAMPLES,
        exit_status="that of the diagnosis or the sweep that was saved, or 2 if the file is bad.",
        allow_abbrev=True,
    )
    parser.add_argument(
        "findings", type=Path, metavar="FILE", help="a JSON file that `run`, `fix` or `sweep` wrote"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help=_HTML)
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt.cli.destination import consoles
    from bisect_trt.core import findings
    from bisect_trt.report.terminal import draw

    content = _read(arguments.findings)
    if content and _is_sweep(content):
        return _show_sweep(arguments.findings, content, arguments.html)
    saved = findings.load(arguments.findings, content)
    files = [arguments.findings]
    console = consoles({"--html": arguments.html})[1]
    if arguments.html:
        from bisect_trt.report.files import write_html

        files += write_html(saved, arguments.html)
    draw(saved, console, ", ".join(map(str, files)))
    return saved.exit_status


def _show_sweep(path: Path, content: bytes, html: Path | None) -> int:
    from bisect_trt.cli.destination import consoles
    from bisect_trt.report.layout import unbroken
    from bisect_trt.sweep import gate, page, record, reports

    sweep = record.load(path, content)
    console = consoles({"--html": html})[1]
    if html:
        page.write(sweep, html)
    reports.draw(sweep, console)
    saved = f"Saved {path}" if sweep.complete else f"It did not run to its end. Saved {path}"
    if html:
        saved += f". The page is {html}"
    console.print(unbroken(saved, "dim"), soft_wrap=True)
    return gate.exit_status(sweep)


def _read(path: Path) -> bytes | None:
    """Once, since it may be a pipe. If that fails, loading it as findings says why."""
    try:
        return path.read_bytes() if path.stat().st_size <= MAX_JSON_BYTES else None
    except OSError:
        return None


def _is_sweep(content: bytes) -> bool:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return content.startswith(b'{"sweep_version"')  # One that is damaged.
    return isinstance(document, dict) and "sweep_version" in document
