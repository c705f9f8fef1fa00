"""Shows the step, the builds done and the suspects left while a run works."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

Update = Callable[[str, int, int | None], None]


@contextlib.contextmanager
def show_progress(console: Console) -> Iterator[Update]:
    """One live line on a terminal. Elsewhere, a plain line for each step and build."""
    status = console.status("load", spinner="line") if console.is_terminal else None
    last: list[object] = []

    def update(step: str, builds: int, suspects: int | None) -> None:
        left = "" if suspects is None else f", suspects left: {suspects}"
        line = Text(f"{step}: builds done: {builds}{left}")
        if status is not None:
            status.update(line)
        elif last != [step, builds]:
            last[:] = [step, builds]
            console.print(line, soft_wrap=True)

    with status or contextlib.nullcontext():
        yield update
