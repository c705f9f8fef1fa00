"""`bisect-trt show`: draw saved findings again."""

from __future__ import annotations

import argparse
from pathlib import Path

from bisect_trt.cli.options import add_html_flag


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("show", help="draw saved findings, with no GPU and no model")
    parser.add_argument("findings", type=Path, help="a JSON file that `run` wrote")
    add_html_flag(parser.add_argument)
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
