"""Shows the step, the builds done and the suspects left while a run works."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

_QUIET_SECONDS = 5.0
Update = Callable[[str, int, int | None], None]


@contextlib.contextmanager
def show_progress(console: Console) -> Iterator[Update]:
    """One live line on a terminal. Elsewhere, a plain line for each step, and now and then."""
    status = console.status("load", spinner="line") if console.is_terminal else None
    told_step, told_at = "", 0.0

    def update(step: str, builds: int, suspects: int | None) -> None:
        nonlocal told_step, told_at
        left = "" if suspects is None else f", suspects left: {suspects}"
        line = Text(f"{step}: builds done: {builds}{left}")
        if status is not None:
            status.update(line)
        elif step != told_step or time.monotonic() > told_at + _QUIET_SECONDS:
            told_step, told_at = step, time.monotonic()
            console.print(line, soft_wrap=True)

    with status or contextlib.nullcontext():
        yield update
