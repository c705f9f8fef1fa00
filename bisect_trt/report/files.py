"""Writes the HTML report and the model for Netron. Each replaces only an earlier one of ours."""

from __future__ import annotations

from pathlib import Path

from bisect_trt.core.findings import Findings
from bisect_trt.errors import InputError
from bisect_trt.report.html.page import GENERATOR, render
from bisect_trt.report.netron import PRODUCER, neighbourhood
from bisect_trt.system.destinations import (
    check_writable,
    holds_something,
    is_stream,
    remove,
    write_whole,
)


def check_html_path(path: Path) -> None:
    for file, mark in ((path, GENERATOR), (_netron_path(path), PRODUCER)):
        check_writable(file, "--html")
        if not is_free_or_ours(file, mark):
            raise InputError(
                f"{file} exists and is no report of ours, so it will not be replaced.",
                "Give --html another name.",
            )
        if is_stream(file):
            return  # Nothing is made beside a stream.


def write_html(findings: Findings, path: Path) -> list[Path]:
    check_html_path(path)
    write_whole(path, render(findings).encode())
    if is_stream(path):
        return [path]
    if (model := neighbourhood(findings)) is None:
        remove(_netron_path(path))  # It would be about an earlier run.
        return [path]
    write_whole(_netron_path(path), model.SerializeToString())
    return [path, _netron_path(path)]


def is_free_or_ours(path: Path, mark: str) -> bool:
    """`mark` stands near the start of every such file that we write."""
    if not holds_something(path):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark.encode() in file.read(400)


def _netron_path(path: Path) -> Path:
    return path.parent / f"{path.stem}.neighbourhood.onnx"
