"""What a run may spend, and what it has spent."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from bisect_trt.core.tasks import Task, Work
from bisect_trt.errors import InconclusiveError
from bisect_trt.system.memory import Memory

DEFAULT_BUILD_TIMEOUT = 1800.0
_LAUNCH_SECONDS = 180.0
_REFERENCE_SECONDS = 7200.0
DEFAULT_SMALL_CUT_TIMEOUT = 120.0


@dataclass
class Budget:
    max_builds: int | None = None
    time_limit: float | None = None
    build_timeout: float = DEFAULT_BUILD_TIMEOUT
    builds: int = 0
    runs: int = 0
    started: float = field(default_factory=time.monotonic)
    recalled: int = 0  # Answers from the journal.
    unused_builds: int = 0  # Begun ahead of need, and never asked for.
    memory: Memory = field(default_factory=Memory)
    small_cut_timeout: float = DEFAULT_SMALL_CUT_TIMEOUT  # The least that any cut is given.
    tasks: list[Task] = field(default_factory=list)  # Those under way, from any thread.

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @contextlib.contextmanager
    def busy(self, work: Work, nodes: int = 0) -> Iterator[Task]:
        task = Task(work, self.seconds, nodes)
        self.tasks.append(task)
        try:
            yield task
        finally:
            self.tasks.remove(task)

    def deadline(self, stage: str, share: float = 1.0) -> float:
        """Seconds for one stage. A small `share` of the model gets less, so hangs cost less."""
        scaled = max(self.build_timeout * share * 4, self.small_cut_timeout)
        own = {"launch": _LAUNCH_SECONDS, "reference": _REFERENCE_SECONDS}
        left = math.inf if self.time_limit is None else self.time_limit - self.seconds
        return min(own.get(stage, min(self.build_timeout, scaled)), left)

    @property
    def is_out_of_time(self) -> bool:
        return self.time_limit is not None and self.seconds >= self.time_limit

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """For the few builds that it takes to hand over a result that is in hand."""
        limits = self.max_builds, self.time_limit
        self.max_builds = self.time_limit = None
        try:
            yield
        finally:
            self.max_builds, self.time_limit = limits

    def check_time(self) -> None:
        if self.is_out_of_time:
            raise InconclusiveError(
                f"The time limit of {self.time_limit:g} s ran out.", "Raise --time-limit."
            )

    def check_builds(self) -> None:
        if self.max_builds is not None and self.builds >= self.max_builds:
            builds = "build" if self.max_builds == 1 else "builds"
            raise InconclusiveError(
                f"The budget of {self.max_builds} {builds} ran out.",
                "Raise --max-builds.",
            )

    def spend_build(self) -> None:
        self.check_builds()
        self.builds += 1
