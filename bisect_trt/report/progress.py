"""Shows how long a run has taken, where it stands and what is left, even while one build lasts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.text import Text

from bisect_trt.report.text import counted

_QUIET_SECONDS = 5.0  # In a log, between lines of one step.
_SILENT_SECONDS = 30.0  # A log gets a line this often, even if nothing has changed.
_LONG_SECONDS = 10.0  # A wait for a build is told from here on.
# The steps that must follow before a fault is named. Whether others follow is not known.
_AHEAD = {"locate": "cut out and prove", "cut out": "prove", "shrink": "prove"}
Update = Callable[[str, int, int | None], None]


class Spending(Protocol):
    max_builds: int | None
    time_limit: float | None

    @property
    def seconds(self) -> float: ...


class Progress:
    """The latest news of a run. Its line is made anew each time, so its clock runs."""

    def __init__(self, budget: Spending) -> None:
        self._budget = budget
        self.step, self._builds, self._built_at = "load", 0, 0.0
        self._suspects: int | None = None

    def update(self, step: str, builds: int, suspects: int | None) -> None:
        if builds != self._builds:
            self._built_at = self._budget.seconds
        self.step, self._builds, self._suspects = step, builds, suspects

    def line(self) -> Text:
        now, builds, suspects = self._budget.seconds, self._builds, self._suspects
        done = f"[{_clock(now)}] {self.step}: {counted(builds, 'build')} done"
        if builds and now - self._built_at >= _LONG_SECONDS:
            done += f" (the last {_clock(now - self._built_at)} ago)"
        parts = [done + ("" if suspects is None else f", {counted(suspects, 'suspect')} left")]
        if ahead := _AHEAD.get(self.step):
            parts.append(f"still to {ahead}")
        left = []
        if (most := self._budget.max_builds) is not None:
            left.append(counted(max(most - builds, 0), "build"))
        if (limit := self._budget.time_limit) is not None and limit < float("inf"):
            left.append(_clock(max(limit - now, 0)))
        return Text("; ".join(parts + [f"budget left: {' and '.join(left)}"] * bool(left)))


@contextlib.contextmanager
def show_progress(console: Console, budget: Spending) -> Iterator[Update]:
    """One live line on a terminal. Elsewhere, a plain line for each step, and now and then."""
    progress = Progress(budget)
    # A CI runner that forces colour is still a log.
    if console.is_interactive and console.file.isatty():
        with Live(console=console, get_renderable=progress.line, transient=True):
            yield progress.update
        return

    told_at, ended = 0.0, threading.Event()

    def tell() -> None:
        nonlocal told_at
        told_at = budget.seconds
        console.print(progress.line(), soft_wrap=True)

    def update(step: str, builds: int, suspects: int | None) -> None:
        is_new = step != progress.step
        progress.update(step, builds, suspects)
        if is_new or budget.seconds > told_at + _QUIET_SECONDS:
            tell()

    def keep_telling() -> None:
        while not ended.wait(told_at + _SILENT_SECONDS - budget.seconds):
            if budget.seconds >= told_at + _SILENT_SECONDS:
                tell()

    (thread := threading.Thread(target=keep_telling, daemon=True)).start()
    try:
        yield update
    finally:
        ended.set()
        thread.join()


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes > 59 else f"{minutes}:{rest:02}"
    )
