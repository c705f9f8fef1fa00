"""The reference's side of its worker process. It runs under our own interpreter."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from bisect_trt.core.experiment import BuildConfig, Experiment
from bisect_trt.engines.process import read_tensors
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.engines.reference.slices import Remembered
from bisect_trt.engines.reference.whole import WholeRunner
from bisect_trt.engines.worker import wire
from bisect_trt.engines.worker.heap import Heap
from bisect_trt.engines.worker.serve import Channel
from bisect_trt.engines.worker.spill import Room
from bisect_trt.errors import InconclusiveError
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Question, Rounding

_LEAVES_A_GAP = 1 << 20  # Bytes. After a smaller tensor, a look at the heap is not worth its time.
_IN_FLIGHT = 2  # A result, and its rounded copy.


class ReferenceAdapter:
    def __init__(self, channel: Channel, request: dict[str, Any]) -> None:
        self.heap = Heap()
        self.channel = channel
        self.kernels = Kernels(request["device"])
        self.remembered = Remembered()
        self.interpreters: dict[str, Interpreter] = {}
        self.whole: dict[str, WholeRunner] = {}

    def describe(self, request: dict[str, Any]) -> dict[str, Any]:
        return {"version": ort.__version__, "providers": ort.get_available_providers()}

    def result_types(self, request: dict[str, Any]) -> dict[str, Any]:
        self.channel.enter("reference")
        return {"types": self.kernels.result_types(bytes.fromhex(request["model"]))}

    def evaluate(self, request: dict[str, Any]) -> dict[str, Any]:
        reply = self._evaluate(request)
        self.heap.rest(request["idle"])
        return reply

    def _evaluate(self, request: dict[str, Any]) -> dict[str, Any]:
        self.channel.enter("reference")
        path = request["model"]
        if path not in self.interpreters:
            model = onnx.ModelProto.FromString(Path(path).read_bytes())
            graph = Graph(model, Path(request["weights_folder"]))
            self.interpreters[path] = Interpreter(
                graph, self.kernels, request["float32_bits"], self.remembered
            )
        self.remembered.room = request["remembered"]
        experiment = Experiment(
            nodes=frozenset(request["nodes"]),
            outputs=tuple(request["outputs"]),
            feeds=read_tensors(request["given"]),
            config=BuildConfig(precision=request["precision"]),
            widened=frozenset(request["widened"]),
        )
        asked = request["question"]
        question = Question(**{**asked, "rounding": Rounding(**asked["rounding"])})
        room, spare = Room(request["held"]), request["held"] + request["idle"]

        def hold(array: np.ndarray) -> np.ndarray:
            # Small blocks split the gaps that tensors leave, so the heap outgrows what is live.
            if array.nbytes >= _LEAVES_A_GAP:
                self.heap.give_back(spare + _IN_FLIGHT * array.nbytes)
            return room.hold(array)

        with wire.Writer(request["out"]) as out:
            result = self.interpreters[path](
                experiment, question, hold, out.add, self.channel.progress
            )
        arrays: dict[str, np.ndarray] = {}
        envelopes = {name: _plain(each, arrays) for name, each in result.envelopes.items()}
        return {
            "tensors": out.manifest,
            "envelopes": envelopes,
            "arrays": wire.write(request["out"] + ".arrays", arrays),
            "facts": {name: list(vars(fact).values()) for name, fact in result.facts.items()},
            "gaps": {name: dataclasses.astuple(gap) for name, gap in result.gaps.items()},
            "substituted": result.substituted,
            "runs": [wire.write(f"{request['out']}.{n}", run) for n, run in enumerate(result.runs)],
        }

    def run_whole(self, request: dict[str, Any]) -> dict[str, Any]:
        self.channel.enter("reference")
        path = request["model"]
        if path not in self.whole:
            self.whole.clear()  # A session holds all its weights, so only the latest is kept.
            model = onnx.ModelProto.FromString(Path(path).read_bytes())
            self.whole[path] = WholeRunner(model, Path(request["weights_folder"]), self.kernels)
        try:
            tensors = self.whole[path](read_tensors(request["given"]))
        except InconclusiveError as stop:
            return {"problem": stop.problem}
        return {"tensors": wire.write(request["out"], tensors)}


def _plain(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """For JSON. An array goes into `arrays`, and its key stands in for it."""
    if isinstance(value, np.ndarray):
        key = str(len(arrays))
        arrays[key] = value
        return key
    if dataclasses.is_dataclass(value):
        return {name: _plain(field, arrays) for name, field in vars(value).items()}
    return value


ADAPTER = ReferenceAdapter  # The class that `serve` makes of this module.
