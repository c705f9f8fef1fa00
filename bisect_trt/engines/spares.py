"""More workers of the same engine, for experiments that may be wanted next."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from bisect_trt.engines.budget import Budget
from bisect_trt.engines.builder import Answer, Builder, Job
from bisect_trt.engines.journal import is_settled
from bisect_trt.errors import BisectError


class Spares:
    """They only save time: an answer that the machine's state could have decided is dropped."""

    def __init__(self, builders: Sequence[Builder]) -> None:
        self._builders = list(builders)
        self._begun: dict[str, tuple[str, Future[Answer]]] = {}  # For each engine, one job.
        self._waiting: list[tuple[Job, Budget]] = []
        self._lock = threading.RLock()  # A builder's own thread starts the next job that waits.

    def __len__(self) -> int:
        return len(self._builders)

    def offer(self, job: Job, budget: Budget) -> None:
        """It waits for an idle one, until `forget` is called."""
        with self._lock:
            self._waiting.append((job, budget))
            self._start()

    def forget(self) -> None:
        with self._lock:
            self._waiting.clear()

    def answer(self, job: Job, budget: Budget) -> Answer | None:
        """None if none of them has begun it, or holds or is building its engine."""
        with self._lock:
            self._waiting = [each for each in self._waiting if each[0].engine_key != job.engine_key]
            key, begun = self._begun.pop(job.engine_key, ("", None))
            runs = (b.begin(job) for b in self._builders if b.will_hold == job.engine_key)
            if (future := begun if key == job.key else next(runs, None)) is None:
                return None
        try:
            answer, first = future.result(), (begun or future).result()
        except BisectError:
            return None
        if not is_settled(answer.outcome):
            return None
        with self._lock:
            budget.unused_builds -= begun is not None
        if first is not answer and first.built:
            answer = dataclasses.replace(answer, built=True, seconds=first.seconds + answer.seconds)
        if answer.built:
            budget.spend_build()
        return answer

    def dismiss(self) -> None:
        with self._lock:
            builders, self._builders = self._builders, []
            self._begun.clear()
        with ThreadPoolExecutor() as threads:  # Each takes a while to leave the GPU.
            list(threads.map(Builder.close, builders))

    def _start(self, _: object = None) -> None:
        with self._lock:
            while self._waiting and (idle := [b for b in self._builders if b.idle]):
                job, budget = self._waiting.pop(0)
                if job.engine_key not in self._begun:
                    budget.unused_builds += 1
                    builder = min(idle, key=lambda each: each.began)  # Its engine is the oldest.
                    future = builder.begin(job)
                    self._begun[job.engine_key] = job.key, future
                    future.add_done_callback(self._start)
