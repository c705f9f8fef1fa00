"""The flags that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from bisect_trt.flags import add_problem_flags, request_from

__all__ = ["add_html_flag", "add_problem_flags", "add_result_flags", "request_from"]


def add_result_flags(parser: argparse.ArgumentParser) -> Callable[..., object]:
    """Returns the function that adds more to their group."""
    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="FILE", help="default: MODEL.findings.json, under a new name")
    add_html_flag(add)
    return add


def add_html_flag(add: Callable[..., object]) -> None:
    add("--html", type=Path, metavar="FILE", help="a report with pictures, and a model for Netron")
