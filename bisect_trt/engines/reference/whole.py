"""Runs a whole model on the reference, for those who want its outputs on many samples."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from bisect_trt.core.experiment import Experiment
from bisect_trt.engines.capacity import cores
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.errors import InconclusiveError
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.types import LOW_FLOATS
from bisect_trt.graph.weights import all_tensors
from bisect_trt.numerics.evaluation import Question


class WholeRunner:
    """One unoptimised session, which gives what the interpreter does and is several times faster.

    A model that holds FP16, or that ONNX Runtime cannot run in one piece, goes node by node.
    """

    def __init__(self, model: onnx.ModelProto, folder: Path, kernels: Kernels) -> None:
        self._model, self._folder, self._kernels = model, folder, kernels
        self._names = [value.name for value in model.graph.output]
        self._session: ort.InferenceSession | None = None
        self._interpreter: Interpreter | None = None
        if not _has_low_floats(model.graph):
            with contextlib.suppress(Exception):  # The interpreter says what is amiss, and where.
                self._session = self._load()

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        if self._session is not None:
            with contextlib.suppress(Exception):
                results = zip(self._names, self._session.run(self._names, feeds), strict=True)
                return {name: value for name, value in results if isinstance(value, np.ndarray)}
        if self._interpreter is None:
            self._interpreter = Interpreter(Graph(self._model, self._folder), self._kernels, 23)
        everything = frozenset(range(len(self._interpreter.graph.nodes)))
        result = self._interpreter(Experiment(everything, tuple(self._names), feeds), Question())
        for name, gap in result.gaps.items():
            raise InconclusiveError(f"The reference cannot compute {name}: {gap.reason}.")
        return result.tensors

    def _load(self) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = cores()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self._folder)
        )
        return ort.InferenceSession(
            self._model.SerializeToString(), options, self._kernels.providers, enable_fallback=False
        )


def _has_low_floats(graph: onnx.GraphProto) -> bool:
    types = {tensor.data_type for tensor in all_tensors(graph)}
    types.update(value.type.tensor_type.elem_type for value in graph.input)
    types.update(a.i for node in all_nodes(graph.node) for a in node.attribute if a.name == "to")
    return bool(types & LOW_FLOATS)
