import io
import time
from types import SimpleNamespace

import pytest
from rich.console import Console

from bisect_trt.core.tasks import Task
from bisect_trt.engines.budget import Budget
from bisect_trt.report import progress


def wait_for(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert condition()


def test_the_line_tells_the_time_and_only_what_is_known_to_be_left():
    budget = SimpleNamespace(seconds=3.0, max_builds=None, time_limit=None, tasks=[])
    shown = progress.Progress(budget)
    shown.update("reproduce", 1, 0)
    assert shown.line().plain == "[0:03] running the model: 1 build done"
    shown.update("locate", 2, 120)
    budget.seconds, budget.max_builds, budget.time_limit = 68.0, 3, 7200.0
    assert shown.line().plain == (
        "[1:08] looking for the fault: 2 builds done; 120 nodes could be at fault; "
        "budget left: 1 build and 1:58:52"
    )


def test_the_line_tells_what_has_been_at_work_for_a_while():
    tasks = [Task("build", 3.0), Task("envelope", 60.0, 1102, 411), Task("run", 67.9)]
    budget = SimpleNamespace(seconds=68.0, max_builds=None, time_limit=None, tasks=tasks)
    assert progress.Progress(budget).line().plain.split("; ")[1:] == [
        "the engine is building (1:05 so far)",
        "the reference is measuring normal rounding (node 412 of 1,102)",
    ]


@pytest.mark.parametrize("colour", [False, True])
def test_a_log_gets_plain_lines_even_while_one_build_lasts(monkeypatch, colour):
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.02)
    log = io.StringIO()
    with progress.show_progress(Console(file=log, force_terminal=colour), Budget()) as update:
        update("reproduce", 0, None)
        wait_for(lambda: log.getvalue().count("running the model: 0 builds done\n") > 2)
    assert "\x1b" not in log.getvalue()


def test_a_terminals_clock_runs_with_no_news():
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: True})()
    budget = SimpleNamespace(seconds=0.0, max_builds=None, time_limit=None, tasks=[])
    with progress.show_progress(Console(file=screen, _environ={"TERM": "xterm"}), budget):
        budget.seconds = 61.0
        wait_for(lambda: "[1:01] load" in screen.getvalue())
    assert screen.getvalue().endswith("\x1b[2K")  # The line is erased.
