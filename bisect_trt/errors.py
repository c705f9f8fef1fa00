"""Errors meant for the user: a sentence about their problem, then what to try next."""

from __future__ import annotations


class BisectError(Exception):
    exit_status = 2

    def __init__(self, problem: str, next_step: str = "") -> None:
        super().__init__(f"{problem} {next_step}".strip())
        self.problem = problem
        self.next_step = next_step


class InputError(BisectError):
    """A model, file or flag that cannot be used as given."""


class UnfitError(BisectError):
    """This machine lacks something that the run needs."""

    exit_status = 3


class InstallError(UnfitError):
    """An engine does not work, and `doctor` is the next step."""


class InconclusiveError(BisectError):
    """The diagnosis cannot go on. What it has established so far still stands."""

    exit_status = 3


def first_line(error: BaseException | str, limit: int = 300) -> str:
    """A library's message, short enough to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    return (lines[0] if lines else type(error).__name__)[:limit].rstrip(". ")
