"""Measures how long an engine takes to run."""

from __future__ import annotations

import statistics
import time
from typing import Callable

_ROUNDS = 9
_ROUND_SECONDS = 0.02
_SLOW_SECONDS = 0.04  # A run that is this long evens out short disturbances by itself.
_MOST_RUNS_A_ROUND = 200


def seconds_a_run(
    start: Callable[[], object], finish: Callable[[], object] = lambda: None
) -> float:
    """The median over several rounds of runs back to back. `finish` waits for those started."""

    def round_of(runs: int) -> float:
        began = time.perf_counter()
        for _ in range(runs):
            start()
        finish()
        return (time.perf_counter() - began) / runs

    if (first := round_of(1)) >= _SLOW_SECONDS and (second := round_of(1)) >= _SLOW_SECONDS:
        return statistics.median((first, second, round_of(1)))
    runs = min(int(_ROUND_SECONDS / max(round_of(2), 1e-9)) + 1, _MOST_RUNS_A_ROUND)
    return statistics.median(round_of(runs) for _ in range(_ROUNDS))
