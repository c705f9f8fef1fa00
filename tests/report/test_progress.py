import io
import time
from types import SimpleNamespace

import pytest
from rich.console import Console

from bisect_trt.engines.budget import Budget
from bisect_trt.report import progress


def wait_for(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert condition()


def test_the_line_tells_the_time_and_only_what_is_known_to_be_left():
    budget = SimpleNamespace(seconds=3.0, max_builds=None, time_limit=None)
    shown = progress.Progress(budget)
    shown.update("reproduce", 1, None)
    assert shown.line().plain == "[0:03] reproduce: 1 build done"
    shown.update("locate", 2, 120)
    budget.seconds, budget.max_builds, budget.time_limit = 68.0, 3, 7200.0
    assert shown.line().plain == (
        "[1:08] locate: 2 builds done (the last 1:05 ago), 120 suspects left; "
        "still to cut out and prove; budget left: 1 build and 1:58:52"
    )


@pytest.mark.parametrize("colour", [False, True])
def test_a_log_gets_plain_lines_even_while_one_build_lasts(monkeypatch, colour):
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.02)
    log = io.StringIO()
    with progress.show_progress(Console(file=log, force_terminal=colour), Budget()) as update:
        update("reproduce", 0, None)
        wait_for(lambda: log.getvalue().count("reproduce: 0 builds done\n") > 2)
    assert "\x1b" not in log.getvalue()


def test_a_terminals_clock_runs_with_no_news():
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: True})()
    budget = SimpleNamespace(seconds=0.0, max_builds=None, time_limit=None)
    with progress.show_progress(Console(file=screen, _environ={"TERM": "xterm"}), budget):
        budget.seconds = 61.0
        wait_for(lambda: "[1:01] load" in screen.getvalue())
    assert screen.getvalue().endswith("\x1b[2K")  # The line is erased.
