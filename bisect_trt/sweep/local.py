"""Runs jobs on this machine, one to a GPU."""

from __future__ import annotations

import itertools
import os
import queue
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from bisect_trt.engines.worker.gpu import count_gpus
from bisect_trt.sweep.job import RowJob, RowResult, RowRunner


def run_locally(
    jobs: Sequence[RowJob], at_once: int | None
) -> Generator[tuple[RowJob, RowResult], None, None]:
    gpus = _gpus()
    free: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for gpu in itertools.islice(itertools.cycle(gpus), at_once or len(gpus)):
        free.put(gpu)
    runner = RowRunner()

    def run(job: RowJob) -> tuple[RowJob, RowResult]:
        gpu = free.get()
        try:
            return job, runner.run(job, gpu)
        finally:
            free.put(gpu)

    pool = ThreadPoolExecutor(at_once or len(gpus))
    try:
        for future in as_completed([pool.submit(run, job) for job in jobs]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        runner.stop()
        pool.shutdown()


def _gpus() -> Sequence[str | None]:
    """As CUDA_VISIBLE_DEVICES names them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = map(str, range(count_gpus())) if listed is None else listed.split(",")
    return [name for name in names if name] or [None]
