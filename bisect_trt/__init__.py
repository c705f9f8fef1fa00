"""Find and prove the node at which an ONNX model goes wrong under TensorRT."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bisect_trt import testing
    from bisect_trt.api.recording import Recording, record
    from bisect_trt.api.run import Result, run
    from bisect_trt.core.findings import Finding
    from bisect_trt.engines.custom import Candidate
    from bisect_trt.errors import BisectError

__version__ = "0.2.0"
# With the command line and the findings format, these are the interface. All else is internal.
__all__ = [
    "BisectError",
    "Candidate",
    "Finding",
    "Recording",
    "Result",
    "__version__",
    "record",
    "run",
    "testing",
]

_HOMES = {
    "BisectError": "errors",
    "Candidate": "engines.custom",
    "Finding": "core.findings",
    "Recording": "api.recording",
    "Result": "api.run",
    "record": "api.recording",
    "run": "api.run",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loaded on first use, so that the command starts at once."""
        if name == "testing":
            return importlib.import_module("bisect_trt.testing")
        if name not in _HOMES:
            raise AttributeError(f"module 'bisect_trt' has no attribute '{name}'")
        return getattr(importlib.import_module(f"bisect_trt.{_HOMES[name]}"), name)
