"""Reads TensorRT's INT8 calibration cache, and places the pairs that it amounts to.

TensorRT chooses for itself which layers of an implicit build run in INT8, so this is a simulation:
it takes every convolution and matrix product whose inputs have a scale.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from bisect_trt.errors import InputError, first_line
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import numpy_type, opset_of
from bisect_trt.quantisation.constants import constant
from bisect_trt.quantisation.quantisers import output_axis

_HEADER = re.compile(r"TRT-\d+-\w+")
_ENTRY = re.compile(r"(.+):\s*([0-9a-fA-F]{1,8})")
_OPSET = 13  # The first with scales per channel.
_WHICH_FILE = "Give --calib the cache that TensorRT wrote when it calibrated this model."


def read_cache(path: Path) -> dict[str, float]:
    """Each tensor's scale. A line holds its name, and the scale's FP32 bits in hexadecimal."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(
            f"Cannot read the calibration cache {path}: {error.strerror}.", "Check the path."
        ) from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as a cache is.", _WHICH_FILE) from None
    numbered = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered or not _HEADER.fullmatch(numbered[0][1]):
        raise InputError(
            f"{path} does not start as a cache does, with TRT-8601-EntropyCalibration2.",
            _WHICH_FILE,
        )
    scales = {}
    for number, line in numbered[1:]:
        entry = _ENTRY.fullmatch(line)
        scale = float(np.uint32(int(entry[2], 16)).view(np.float32)) if entry else -1.0
        # TensorRT drops leading zeros, but a scale with fewer digits is a line that was cut short.
        if not entry or scale < 0 or 1 < len(entry[2]) < 7:
            raise InputError(
                f"Line {number} of {path} is not a tensor's name and its scale in hexadecimal.",
                _WHICH_FILE,
            )
        if 1e-37 < scale < np.inf:  # A tensor that was all zeros, or held a mask, has no scale.
            scales[entry[1].strip()] = scale
    return scales


def with_pairs(graph: Graph, scales: Mapping[str, float]) -> tuple[Graph, tuple[str, ...]]:
    """The model with Q/DQ pairs, and the layers that stay in float for want of a scale."""
    if graph.quantizers:
        raise InputError(
            "The model has Q/DQ nodes, so TensorRT would ignore a calibration cache.",
            "Leave out --calib, and give the model before quantisation with --float-model.",
        )
    graph = _at_opset(graph)
    placer, skipped = _Placer(graph, scales), []
    for index, node in enumerate(graph.nodes):
        if index in graph.derived:
            continue
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            if all(name in scales or constant(graph, name) is not None for name in node.input[:2]):
                placer.quantise(index, 0, 1)
            else:
                skipped.append(node.name)
        elif node.op_type == "Add":  # A skip connection is added in the convolution's own kernel.
            fused = [placer.ends_convolution(name) for name in node.input]
            skip = 1 if fused[0] else 0
            if any(fused) and node.input[skip] in scales and not graph.is_derived(node.input[skip]):
                placer.quantise(index, skip)
    if not placer.changed:
        raise InputError(
            "The calibration cache has no scale for any convolution or matrix product.",
            _WHICH_FILE,
        )
    return placer.graph_with_pairs(), tuple(skipped)


class _Placer:
    def __init__(self, graph: Graph, scales: Mapping[str, float]) -> None:
        self.graph, self.scales = graph, scales
        self.changed: dict[int, list[onnx.NodeProto]] = {}
        self._added: list[onnx.TensorProto] = []
        self._restored: dict[tuple[str, int | None], str] = {}
        self._taken = {*graph.inputs, *graph.initializers, *graph.producer, *graph.index}

    def ends_convolution(self, name: str) -> bool:
        index = self.graph.producer.get(name)
        if index is not None and self.graph.nodes[index].op_type == "BatchNormalization":
            return self.ends_convolution(self.graph.nodes[index].input[0])
        return index in self.changed and self.graph.nodes[index].op_type == "Conv"

    def quantise(self, index: int, *places: int) -> None:
        node, nodes = onnx.NodeProto(), []
        node.CopyFrom(self.graph.nodes[index])
        for place in places:
            name, weight = node.input[place], constant(self.graph, node.input[place])
            per_channel = weight is not None and weight.ndim > 1 and place == 1
            axis = output_axis(node, weight.ndim) if weight is not None and per_channel else None
            if (name, axis) not in self._restored:
                nodes += self._pair(name, weight, axis)
            node.input[place] = self._restored[name, axis]
        self.changed[index] = [*nodes, node]

    def graph_with_pairs(self) -> Graph:
        model = onnx.ModelProto()
        model.CopyFrom(self.graph.model)
        model.graph.ClearField("node")
        for index, node in enumerate(self.graph.nodes):
            model.graph.node.extend(self.changed.get(index, [node]))
        model.graph.initializer.extend(self._added)
        return Graph(model, self.graph.weights_folder)

    def _pair(self, name: str, weight: np.ndarray | None, axis: int | None) -> list[onnx.NodeProto]:
        if weight is None:
            scale = np.array(self.scales[name])
        else:
            others = tuple(each for each in range(weight.ndim) if each != axis)
            peak = np.abs(weight.astype(np.float32)).max(others)
            scale = np.where(peak > 0, peak / 127, 1)
        stem = name
        while any(f"{stem}/{end}" in self._taken for end in ("scale", "zero", "Q", "DQ")):
            stem += "_"
        read = [f"{stem}/scale", f"{stem}/zero"]
        self._taken.add(read[0])
        dtype = numpy_type(self.graph.element_type(name) or onnx.TensorProto.FLOAT)
        self._added.append(numpy_helper.from_array(scale.astype(dtype), read[0]))
        self._added.append(numpy_helper.from_array(np.zeros(scale.shape, np.int8), read[1]))
        codes, restored = f"{stem}/Q", f"{stem}/DQ"
        self._restored[name, axis] = restored
        return [
            helper.make_node("QuantizeLinear", [name, *read], [codes], codes, axis=axis),
            helper.make_node("DequantizeLinear", [codes, *read], [restored], restored, axis=axis),
        ]


def _at_opset(graph: Graph) -> Graph:
    low_floats = any(numpy_type(t.data_type).name == "float16" for t in graph.initializers.values())
    wanted = 19 if low_floats else _OPSET  # Pairs take FP16 from 19 on.
    if opset_of(graph.model) >= wanted:
        return graph
    try:
        model = onnx.version_converter.convert_version(graph.model, wanted)
    except Exception as error:  # This C++ pass raises a different type for each complaint.
        raise InputError(
            f"Q/DQ pairs need opset {wanted}, and the model does not convert: {first_line(error)}.",
            f"Export it again with opset {wanted} or later.",
        ) from error
    return Graph(model, graph.weights_folder)
