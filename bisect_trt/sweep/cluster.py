"""Runs jobs on Ray, which places them, gives each a GPU, and tries again when a worker is lost."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any

from bisect_trt.core.options import parse_flags
from bisect_trt.engines.table import ENGINES
from bisect_trt.errors import UnfitError, first_line
from bisect_trt.sweep.job import RowJob, RowResult, RowRunner

_RETRIES = 2
_CONNECT_SECONDS = 10
_SCALE_UP_MINUTES = 15  # For a cloud to start a machine and pull its image.


def run_on_ray(
    jobs: Sequence[RowJob], address: str, tell: Callable[[str], None]
) -> Generator[tuple[RowJob, RowResult], None, None]:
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
        has_gpu = bool(ray.cluster_resources().get("GPU"))
        if not has_gpu and any(map(_needs_gpu, jobs)) and not _started_here(ray):
            has_gpu = _wait_for_gpu(ray, tell)
        task = ray.remote(num_cpus=1, num_gpus=int(has_gpu), max_retries=_RETRIES)(_run)
        pending = {task.remote(job): job for job in jobs}
        while pending:
            for finished in ray.wait(list(pending), timeout=1)[0]:
                try:
                    done = ray.get(finished)
                except ray.exceptions.RayError as error:
                    done = RowResult(
                        error=f"Its worker failed: {first_line(getattr(error, 'cause', error))}."
                    )
                yield pending.pop(finished), done
    finally:
        ray.shutdown()


def _started_here(ray: Any) -> bool:
    """Such a cluster has no autoscaler. Ray has no public call that tells."""
    node = ray._private.worker._global_node
    return node is not None and bool(node.is_head())


def _needs_gpu(job: RowJob) -> bool:
    """A build for an engine that is not named may be TensorRT-RTX's, which needs none."""
    request = parse_flags(Path(), job.row.arguments(), "The sweep's flags")
    if request.reference == "cuda":
        return True
    if request.via:
        return False
    if request.candidate is None:
        return not request.build_only
    kind = ENGINES[request.candidate]
    return bool(kind.trtexec) and not (request.build_only and kind.builds_side_by_side)


def _wait_for_gpu(ray: Any, tell: Callable[[str], None]) -> bool:
    """Ray counts only the nodes that are up, and adds one when a waiting task asks for it."""
    tell(
        f"The cluster has no GPU now. Waiting up to {_SCALE_UP_MINUTES} minutes for Ray to add one."
    )
    request = ray.remote(num_cpus=1, num_gpus=1)(_nothing).remote()
    if ray.wait([request], timeout=60 * _SCALE_UP_MINUTES)[0]:
        return True
    ray.cancel(request)
    if ray.cluster_resources().get("GPU"):  # It came, and other work has it for now.
        return True
    tell("No GPU came, so the rows run without one.")
    return False


def _nothing() -> None:
    pass


def _run(job: RowJob) -> RowResult:
    return RowRunner().run(job)
