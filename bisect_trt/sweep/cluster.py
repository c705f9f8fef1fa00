"""Runs jobs on Ray, which places them, gives each a GPU, and tries again when a worker is lost."""

from __future__ import annotations

import logging
import socket
from collections.abc import Generator, Sequence

from bisect_trt.errors import UnfitError, first_line
from bisect_trt.sweep.job import Done, Job, Runner

_RETRIES = 2
_CONNECT_SECONDS = 10


def run_on_ray(jobs: Sequence[Job], address: str) -> Generator[tuple[Job, Done], None, None]:
    """With no address: the cluster in RAY_ADDRESS, or this machine's, or else a new one here."""
    try:
        import ray
    except ImportError as error:
        raise UnfitError("Ray is not installed.", "Run `pip install '.[ray]'`.") from error
    try:
        host, _, port = address.rpartition(":")
        if port.isdecimal() and "/" not in host:  # Ray itself would go on trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address or None, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise UnfitError(
            f"Ray does not start: {first_line(error)}.", "Check the address."
        ) from error

    try:
        gpus = 1 if ray.cluster_resources().get("GPU") else 0
        task = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_RETRIES)(_run)
        pending = {task.remote(job): job for job in jobs}
        while pending:
            for finished in ray.wait(list(pending), timeout=1)[0]:
                try:
                    done = ray.get(finished)
                except ray.exceptions.RayError as error:
                    done = Done(
                        error=f"Its worker failed: {first_line(getattr(error, 'cause', error))}."
                    )
                yield pending.pop(finished), done
    finally:
        ray.shutdown()


def _run(job: Job) -> Done:
    return Runner().run(job)
