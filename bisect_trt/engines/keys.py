"""Digests that say when two experiments need the same engine, or have the same answer."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bisect_trt.core.experiment import BuildConfig, Experiment
from bisect_trt.engines.capacity import cores
from bisect_trt.engines.engine import Build
from bisect_trt.graph.shape_inputs import shape_inputs

_BLOCK_BYTES = 1 << 22
_MOST_READERS = 8
_reading: dict[str, threading.Lock] = {}


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path | str) -> str:
    status, whole = Path(path).stat(), str(Path(path).absolute())
    with _reading.setdefault(whole, threading.Lock()):  # Another thread may be at it.
        return _read_digest(whole, status.st_ino, status.st_size, status.st_ctime_ns)


def large_file_digest(path: Path) -> str:
    """Of its blocks, which are hashed side by side. So it is not the file's SHA-256."""
    status = path.stat()
    return _digest_of_blocks(path.absolute(), status.st_size, status.st_ino, status.st_ctime_ns)


def hash_ahead(path: Path) -> None:
    """So that `file_digest` answers at once. An error is left for that to raise."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            file_digest(path)


def engine_key(build: Build, weights: str) -> str:
    """`weights` stands for the external data that the model refers to."""
    experiment = build.experiment
    return digest_of(
        hashlib.sha256(build.model.SerializeToString()).hexdigest(),
        weights,
        build.float32_nodes,
        _settings(experiment.config),
        _ranges(build),
        experiment.unfused,
        experiment.build_only,
        experiment.engine_file and file_digest(experiment.engine_file),
        experiment.build_repeat,
        experiment.parse_only,
        experiment.keeps_cache,
        build.file and file_digest(build.file),
    )


def run_key(engine: str, experiment: Experiment) -> str:
    return digest_of(
        engine,
        experiment.runs,
        experiment.profile,
        experiment.specialized,
        experiment.timed,
        tensors_digest(experiment.feeds),
        experiment.seconds,
        experiment.shares_gpu,
    )


def tensors_digest(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, value in tensors.items():
        digest.update(json.dumps((name, value.dtype.name, value.shape)).encode())
        if value.dtype.kind == "O":
            digest.update(repr(value.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


@functools.lru_cache(256)
def _read_digest(path: str, *version: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


@functools.lru_cache(256)
def _digest_of_blocks(path: Path, size: int, *version: int) -> str:
    def of_block(start: int) -> str:
        with path.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(_BLOCK_BYTES)).hexdigest()

    with ThreadPoolExecutor(min(cores(), _MOST_READERS)) as threads:
        return digest_of(*threads.map(of_block, range(0, size, _BLOCK_BYTES)))


def _settings(config: BuildConfig) -> dict[str, object]:
    settings = config.flat()
    if config.plugins:
        settings["plugins"] = [file_digest(path) for path in config.plugins]
    if config.timing_cache:
        settings["timing_cache"] = file_digest(config.timing_cache)
    return settings


def _ranges(build: Build) -> list[object]:
    """Without a span an input is built for the size fed, and for its value if it may be a shape."""
    experiment = build.experiment
    sizing = shape_inputs(build.model.graph, experiment.feeds)
    ranges: list[object] = []
    for profile in experiment.profiles or ({},):
        for name, value in experiment.feeds.items():
            span = profile.get(name)
            like_a_shape = value.dtype.kind in "iu" and value.ndim < 2 and value.size <= 8
            held = (like_a_shape or name in sizing) and not (span and span.values)
            ranges += [
                (span.shapes, span.values) if span else value.shape,
                value.tolist() if held else None,
            ]
    return ranges
