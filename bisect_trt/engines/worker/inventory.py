"""For `doctor`: the GPU, driver and CUDA that an interpreter finds. It starts no engine."""

from __future__ import annotations

import ctypes
import importlib.metadata
import re
from typing import Any

from .gpu import cuda_version, describe_gpu, driver_release
from .serve import Channel

_WHEEL = re.compile(r"(tensorrt(?:-rtx)?)-cu(\d+)(?:-bindings|-libs)?")


class InventoryAdapter:
    def __init__(self, channel: Channel, request: dict[str, Any]) -> None:
        pass

    def describe(self, request: dict[str, Any]) -> dict[str, Any]:
        names = (each.metadata["Name"] or "" for each in importlib.metadata.distributions())
        wheels = filter(None, (_WHEEL.fullmatch(name.lower().replace("_", "-")) for name in names))
        built_for: dict[str, set[int]] = {}
        for wheel in wheels:
            built_for.setdefault(wheel[1], set()).add(int(wheel[2]))
        return {
            **describe_gpu(),
            "driver_release": driver_release(),
            "runtime": _runtime(),
            "built_for": {engine: sorted(majors) for engine, majors in built_for.items()},
        }


def _runtime() -> str:
    """The CUDA runtime that Polygraphy would load for its buffers."""
    try:
        from polygraphy import cuda
        from polygraphy.exception import PolygraphyException
    except ImportError:
        return ""
    version = ctypes.c_int()
    try:
        cuda.wrapper().handle.cudaRuntimeGetVersion(ctypes.byref(version))
    except (OSError, PolygraphyException):
        return ""
    return cuda_version(version.value) if version.value else "of an unknown version"


ADAPTER = InventoryAdapter  # The class that `serve` makes of this module.
