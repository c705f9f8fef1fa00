"""Outcomes and built engines on disk, so that a run that was killed repeats no build."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import shutil
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import bisect_trt
from bisect_trt.core.experiment import Experiment, Layer, Outcome, Status
from bisect_trt.engines.complaints import is_cuda_error
from bisect_trt.engines.keys import digest_of, file_digest
from bisect_trt.engines.process import dtype_named
from bisect_trt.engines.store import Store
from bisect_trt.engines.worker import wire
from bisect_trt.engines.worker.spill import Room

FORMAT_VERSION = 1
DEFAULT_BYTES = 4 << 30

_WRITTEN_AT_ONCE_BYTES = 1 << 24
_BLOCK_BYTES = 1 << 22
_OWN_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL")


def default_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return Path(cache or os.path.expanduser("~/.cache"), "bisect-trt", "journal")


def is_settled(outcome: Outcome) -> bool:
    """Whether the experiment alone decided it, and not the state of the machine."""
    if outcome.status is Status.CRASH:
        return any(name in outcome.message for name in _OWN_SIGNALS)
    passing = (Status.TIMEOUT, Status.OUT_OF_MEMORY, Status.HARNESS_ERROR)
    return outcome.status not in passing and not is_cuda_error(outcome.message)


def is_repeat(experiment: Experiment) -> bool:
    """Such an experiment is only worth anything if it is really made again."""
    again = experiment.build_repeat or experiment.runs > 1 or experiment.seconds
    return bool(again or experiment.timed or experiment.keeps_cache)


class Journal:
    """`scope` names what every answer depends on besides its experiment: engines and GPU."""

    def __init__(self, store: Store, scope: Callable[[], str]) -> None:
        self.store = store
        self._scope = scope
        self._writer = ThreadPoolExecutor(1)

    def has(self, key: str) -> bool:
        return self.store.has(self._entry("outcome", key))

    def outcome(self, key: str) -> Outcome | None:
        return self.store.read(self._entry("outcome", key), _decode)

    def keep(self, key: str, outcome: Outcome) -> None:
        if is_settled(outcome):
            self._write("outcome", key, outcome.size, lambda archive: _encode(outcome, archive))

    def fetch_plan(self, key: str, target: Path) -> bool:
        def extract(archive: zipfile.ZipFile) -> bool:
            with archive.open("plan") as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, _BLOCK_BYTES)
            return True

        return bool(self.store.read(self._entry("plan", key), extract))

    def keep_plan(self, key: str, plan: Path) -> None:
        """Takes the file over."""

        def insert(archive: zipfile.ZipFile) -> None:
            with plan.open("rb") as source, archive.open("plan", "w", force_zip64=True) as file:
                shutil.copyfileobj(source, file, _BLOCK_BYTES)

        self._write("plan", key, plan.stat().st_size, insert)
        self._writer.submit(plan.unlink)

    def timing_cache(self, users_cache: str) -> Path:
        """Where a builder that picks kernels by timing keeps its picks, for later runs too."""
        entry = self._entry("timing", users_cache and file_digest(users_cache))
        return self.store.folder / f"{entry}.timing"

    def close(self) -> None:
        self._writer.shutdown()
        self.store.prune()

    def _entry(self, kind: str, key: str) -> str:
        return digest_of(FORMAT_VERSION, _releases(), self._scope(), kind, key)

    def _write(
        self, kind: str, key: str, size: int, encode: Callable[[zipfile.ZipFile], None]
    ) -> None:
        if size <= _WRITTEN_AT_ONCE_BYTES:
            self.store.write(self._entry(kind, key), size, encode)
        else:
            self._writer.submit(self.store.write, self._entry(kind, key), size, encode)


@functools.cache
def _releases() -> tuple[str, str]:
    """Another release may drive the engine, or read its errors, otherwise. Its entries lapse."""
    return bisect_trt.__version__, importlib.metadata.version("polygraphy")


def _encode(outcome: Outcome, archive: zipfile.ZipFile) -> None:
    def tensors(group: str, values: Mapping[str, np.ndarray]) -> dict[str, Any]:
        described = {}
        for position, (name, value) in enumerate(values.items()):
            entry: dict[str, Any] = {"dtype": value.dtype.name, "shape": value.shape}
            if value.dtype.kind in "OU":
                entry["strings"] = [str(item) for item in value.flat]
            else:
                entry["member"] = f"{group}/{position}"
                with archive.open(entry["member"], "w", force_zip64=True) as file:
                    file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            described[name] = entry
        return described

    header = {
        "status": outcome.status.value,
        "stage": outcome.stage,
        "message": outcome.message,
        "named_nodes": dict(outcome.named_nodes),
        "layers": [dataclasses.astuple(layer) for layer in outcome.layers],
        "elsewhere": outcome.elsewhere,
        "types": dict(outcome.types),
        "tensors": tensors("tensors", outcome.tensors),
        "unfused": tensors("unfused", outcome.unfused),
    }
    archive.writestr("outcome.json", json.dumps(header))


def _decode(archive: zipfile.ZipFile) -> Outcome:
    room = Room(wire.MAP_FROM_BYTES)  # As an outcome comes from a worker.

    def tensor(entry: dict[str, Any]) -> np.ndarray:
        if "strings" in entry:
            return np.array(entry["strings"], object).reshape(entry["shape"])
        dtype = dtype_named(entry["dtype"])
        data = np.empty(math.prod(entry["shape"]) * dtype.itemsize, np.uint8)
        with archive.open(entry["member"]) as file:
            for start in range(0, data.size, _BLOCK_BYTES):
                data[start : start + _BLOCK_BYTES] = np.frombuffer(file.read(_BLOCK_BYTES), "u1")
            if file.read(1):  # Its checksum is only compared at its end.
                raise ValueError("the tensor is longer than its shape")
        data = room.hold(data)
        data.flags.writeable = False
        return data.view(dtype).reshape(entry["shape"])

    header = json.loads(archive.read("outcome.json"))
    layers = tuple(
        Layer(name, tuple(nodes), tuple(outputs), tactic, formats)
        for name, nodes, outputs, tactic, formats in header["layers"]
    )
    return Outcome(
        Status(header["status"]),
        {name: tensor(entry) for name, entry in header["tensors"].items()},
        header["stage"],
        header["message"],
        header["named_nodes"],
        layers,
        {name: tensor(entry) for name, entry in header["unfused"].items()},
        tuple(header["elsewhere"]),
        types=header["types"],
    )
