"""Measures how long an engine takes to run."""

from __future__ import annotations

import time
from typing import Callable

_FEWEST_ROUNDS = 3
_ROUND_SECONDS, _ALL_SECONDS = 0.01, 0.1
_MOST_RUNS_A_ROUND = 200


def seconds_a_run(
    start: Callable[[], object], finish: Callable[[], object] = lambda: None
) -> float:
    """The least over several rounds of runs back to back, since other work only adds time.

    `finish` waits for the runs that were started.
    """

    def round_of(runs: int) -> float:
        began = time.perf_counter()
        for _ in range(runs):
            start()
        finish()
        return (time.perf_counter() - began) / runs

    end = time.perf_counter() + _ALL_SECONDS
    rounds = [round_of(1)]
    while len(rounds) < _FEWEST_ROUNDS or time.perf_counter() < end:
        runs = int(_ROUND_SECONDS / max(min(rounds), 1e-9)) + 1
        rounds.append(round_of(min(runs, _MOST_RUNS_A_ROUND)))
    return min(rounds)
