"""`bisect-trt show`: draw saved findings again."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

_HTML = "a report with pictures, and a model for Netron"


def add_result_flags(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """For `run` and `fix`. Returns the function that adds more to their group."""
    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="FILE", help="default: MODEL.findings.json, under a new name")
    add("--html", type=Path, metavar="FILE", help=_HTML)
    return add


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("show", help="draw saved findings, with no GPU and no model")
    parser.add_argument("findings", type=Path, help="a JSON file that `run` wrote")
    parser.add_argument("--html", type=Path, metavar="FILE", help=_HTML)
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt import findings
    from bisect_trt.cli.destination import consoles
    from bisect_trt.report.terminal import draw

    saved = findings.load(arguments.findings)
    files = [arguments.findings]
    console = consoles({"--html": arguments.html})[1]
    if arguments.html:
        from bisect_trt.report.files import write_html

        files += write_html(saved, arguments.html)
    draw(saved, console, ", ".join(map(str, files)))
    return saved.exit_status
