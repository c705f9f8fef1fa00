"""A candidate engine of the user's own. It runs in their process, so no deadline holds it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx

from bisect_trt import thresholds
from bisect_trt.core.experiment import EngineInfo, Experiment, Outcome, Status
from bisect_trt.engines.complaints import is_out_of_memory
from bisect_trt.engines.engine import Build
from bisect_trt.graph import weights
from bisect_trt.numerics.arrays import as_array

Runner = Callable[[dict[str, np.ndarray]], Mapping[str, Any] | Sequence[Any]]


class Candidate(Protocol):
    """An engine to check. It may also have `name`, `version` and `float32_bits` attributes."""

    def build(self, model: onnx.ModelProto) -> Runner:
        """Compiles the model, or raises. The result gives all outputs, by name or in order."""


class CustomEngine:
    def __init__(self, candidate: Candidate) -> None:
        self.info = EngineInfo(
            str(getattr(candidate, "name", type(candidate).__name__)),
            str(getattr(candidate, "version", "")),
            float32_bits=getattr(candidate, "float32_bits", EngineInfo.float32_bits),
            probed=not hasattr(candidate, "float32_bits"),
            repeat_seconds=thresholds.REPEAT_SECONDS,
        )
        self._candidate = candidate
        self._runner: Runner | None = None
        self._outputs: list[str] = []

    def build(self, build: Build) -> Outcome:
        model = onnx.ModelProto.FromString(
            build.file.read_bytes() if build.file else build.model.SerializeToString()
        )
        for tensor in filter(weights.is_external, weights.model_tensors(model)):
            weights.embed(tensor, build.weights_folder)
        self._outputs, self._runner = [value.name for value in model.graph.output], None
        try:
            self._runner = self._candidate.build(model)
        except Exception as error:
            return _refusal(Status.BUILD_ERROR, "build", error)
        return Outcome(Status.BUILT)

    def run(self, feeds: Mapping[str, np.ndarray], experiment: Experiment) -> Outcome:
        if not callable(self._runner):
            return Outcome(Status.HARNESS_ERROR, stage="run", message="build() gave no function")
        try:
            # Copies, since an engine may write over its inputs, or reuse its output buffers.
            results = self._runner({name: np.array(value) for name, value in feeds.items()})
        except Exception as error:
            return _refusal(Status.RUN_ERROR, "run", error)
        results = [results] if hasattr(results, "shape") else results
        if isinstance(results, list | tuple) and len(results) == len(self._outputs):
            results = dict(zip(self._outputs, results, strict=True))
        if not isinstance(results, Mapping) or any(name not in results for name in self._outputs):
            said = "it did not return a value for each of the model's outputs"
            return Outcome(Status.HARNESS_ERROR, stage="run", message=said)
        return Outcome(Status.RAN, {name: as_array(results[name]).copy() for name in self._outputs})

    def close(self) -> None:
        self._runner = None


def _refusal(status: Status, stage: str, error: Exception) -> Outcome:
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or is_out_of_memory(message):
        status = Status.OUT_OF_MEMORY
    return Outcome(status, stage=stage, message=message)
