"""Shows how long a run has taken, where it stands and what is left, even while one build lasts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.text import Text

from bisect_trt.core.tasks import Task, Work
from bisect_trt.report.text import counted

_QUIET_SECONDS = 5.0  # In a log, between lines of one step.
_SILENT_SECONDS = 30.0  # A log gets a line this often, even if nothing has changed.
_LONG_SECONDS = 1.0  # Shorter work is not told, since the line would only flicker.
# For the steps whose names are the manual's. The others say what they do.
_STEPS = {
    "load": "loading the model",
    "reproduce": "running the model",
    "shapes": "trying other shapes",
    "stretches": "checking the model part by part",
    "ranges": "looking for overflows",
    "locate": "looking for the fault",
    "cut out": "testing the suspect nodes by themselves",
    "shrink": "looking for the fewest nodes that fail",
    "prove": "testing whether those nodes are the cause",
    "explain": "finding out what kind of fault it is",
    "quantisation": "measuring what quantisation costs",
    "conversion": "measuring what 16 bits cost",
    "build": "building the model",
    "check our copy": "checking that our working copy is wrong too",
    "check the original": "running the original on more inputs",
    "try remedies": "trying remedies",
    "verify": "checking the changed model",
    "verify the file": "checking the written file",
    "verify the files": "checking the written files",
    "pad": "padding the picked boxes",
    "split": "splitting the model",
    "pictures": "drawing the report",
    "bundle": "writing the bundle",
    "trim": "taking out changes that are not needed",
    "vary": "looking for inputs on which 16 bits err more",
    "measure": "measuring latency",
}
_WORK: dict[Work, str] = {
    "build": "the engine is building",
    "run": "the engine is running",
    "values": "the reference is computing the right values",
    "envelope": "the reference is measuring normal rounding",
    "narrow": "the reference is simulating the number formats",
}
Update = Callable[[str, int, int | None], None]


class Spending(Protocol):
    max_builds: int | None
    time_limit: float | None
    tasks: list[Task]

    @property
    def seconds(self) -> float: ...


class Progress:
    """The latest news of a run. Its line is made anew each time, so its clock runs."""

    def __init__(self, budget: Spending) -> None:
        self._budget = budget
        self.step, self._builds = "load", 0
        self._suspects: int | None = None

    def update(self, step: str, builds: int, suspects: int | None) -> None:
        self.step, self._builds, self._suspects = step, builds, suspects

    def line(self) -> Text:
        now, step = self._budget.seconds, _STEPS.get(self.step, self.step)
        parts = [f"[{_clock(now)}] {step}: {counted(self._builds, 'build')} done"]
        if self._suspects:
            parts.append(f"{counted(self._suspects, 'node')} could be at fault")
        for task in list(self._budget.tasks):  # A copy, since other threads change it.
            if now - task.began >= _LONG_SECONDS:
                parts.append(f"{_WORK[task.work]} ({_how_far(task, now)})")
        left = []
        if (most := self._budget.max_builds) is not None:
            left.append(counted(max(most - self._builds, 0), "build"))
        if (limit := self._budget.time_limit) is not None and limit < float("inf"):
            left.append(_clock(max(limit - now, 0)))
        if left:
            parts.append(f"budget left: {' and '.join(left)}")
        return Text("; ".join(parts))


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

    thread = threading.Thread(target=keep_telling, daemon=True)
    thread.start()
    try:
        yield update
    finally:
        ended.set()
        thread.join()


def _how_far(task: Task, now: float) -> str:
    if task.nodes:
        return f"node {task.done + 1:,} of {task.nodes:,}"
    return f"{_clock(now - task.began)} so far"


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes > 59 else f"{minutes}:{rest:02}"
    )
