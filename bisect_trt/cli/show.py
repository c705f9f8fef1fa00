"""`bisect-trt show`: draw saved findings again."""

from __future__ import annotations

import argparse
from pathlib import Path


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("show", help="draw saved findings, with no GPU and no model")
    parser.add_argument("findings", type=Path, help="a JSON file that `run` wrote")
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt import findings
    from bisect_trt.report.terminal import draw, make_console

    saved = findings.load(arguments.findings)
    draw(saved, make_console(), str(arguments.findings))
    return saved.exit_status
