"""Weights stay on disk, and every experiment refers to them there."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from bisect_trt.errors import InputError
from bisect_trt.graph.index import EXPORT_AGAIN, all_nodes, bodies
from bisect_trt.graph.types import numpy_type, onnx_type
from bisect_trt.graph.wire_format import field_head

# Smaller tensors stay in the model, where shape inference and parsers expect axes and shapes.
INLINE_BYTES = 4096
_ALIGNMENT = 4096
# TensorRT parses these inline and not as external data, or the other way round.
_NEVER_MOVED_OUT = frozenset(
    map(TensorProto.DataType.Value, "DOUBLE INT16 UINT16 UINT32 UINT64".split())
)


def all_tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from _held_by(graph.node)


def model_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    yield from all_tensors(model.graph)
    for function in model.functions:
        yield from _held_by(function.node)


def _held_by(nodes: Iterable[onnx.NodeProto]) -> Iterator[TensorProto]:
    for node in all_nodes(nodes):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
        for body in bodies(node):
            yield from body.initializer


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def external_files(graph: onnx.GraphProto) -> list[str]:
    return sorted(set(map(location_of, all_tensors(graph))) - {""})


def byte_size(tensor: TensorProto) -> int:
    name = TensorProto.DataType.Name(tensor.data_type)
    packed = 4 if name.endswith(("INT4", "E2M1")) else 2 if name.endswith("INT2") else 0
    bits = packed or 8 * numpy_type(tensor.data_type).itemsize
    return -(-math.prod(tensor.dims) * bits // 8)


def total_bytes(graph: onnx.GraphProto) -> int:
    return sum(map(byte_size, all_tensors(graph)))


def location_of(tensor: TensorProto) -> str:
    return _place(tensor)[0] if is_external(tensor) else ""


def data_folder(model: onnx.ModelProto, path: Path) -> Path:
    """The folder that holds the external data: the model's, or that of the file which it links to.

    The second is how a Hugging Face cache keeps a model and its data.
    """
    first = next(filter(None, map(location_of, model_tensors(model))), "")
    beside = path.parent.resolve()
    inside = "\0" in first or Path(os.path.realpath(beside / first)).is_relative_to(beside)
    return beside if inside else path.resolve().parent


def relocate(tensor: TensorProto, folder: Path, home: Path) -> None:
    """Makes a weight that is found from `folder` name its file from `home`, with no link."""
    real = Path(os.path.realpath(folder / location_of(tensor)))
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = real.relative_to(home).as_posix()


def check_external(tensor: TensorProto, folder: Path, home: Path) -> None:
    location, offset = _place(tensor)
    written = PureWindowsPath(location)  # Reads both kinds of separator.
    path = folder / location
    escapes = written.anchor or ".." in written.parts or "\0" in location
    if escapes or (path.exists() and not path.resolve().is_relative_to(home)):
        raise InputError(
            f"The weight '{tensor.name}' is stored in '{location}', outside the model's folder.",
            "Copy the model and its weight files into one folder, as files and not as links.",
        )
    if not path.is_file():
        raise InputError(
            f"The model's weight file {path} is missing.", "Put it next to the model file."
        )
    if offset < 0 or offset + byte_size(tensor) > path.stat().st_size:
        raise InputError(
            f"The weight file {path} is too short to hold '{tensor.name}'.", "Copy it again."
        )


def read_tensor(tensor: TensorProto, folder: Path) -> np.ndarray:
    """Maps an external tensor rather than reading it, where its type allows."""
    if not is_external(tensor):
        return numpy_helper.to_array(tensor)
    dtype = numpy_type(tensor.data_type)
    if byte_size(tensor) != math.prod(tensor.dims) * dtype.itemsize:
        unpacked = TensorProto()
        unpacked.CopyFrom(tensor)
        embed(unpacked, folder)
        return numpy_helper.to_array(unpacked)
    array = _raw(tensor, folder).view(dtype).reshape(tuple(tensor.dims))
    return array if array.flags.aligned else array.copy()


def identity(tensor: TensorProto, folder: Path) -> Hashable:
    """Of an external tensor's values, without reading them. It changes if their file does."""
    location, offset = _place(tensor)
    path = folder / location
    status = path.stat()
    return path, status.st_ino, status.st_ctime_ns, offset, tensor.data_type, tuple(tensor.dims)


def embed(tensor: TensorProto, folder: Path) -> None:
    tensor.raw_data = _raw(tensor, folder).tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def save_with_weights(model: onnx.ModelProto, folder: Path, path: Path) -> None:
    """Uses up `model` to write one file that holds its external data too.

    The initialisers go from file to file. Protobuf would hold four copies of them all at once.
    """
    for tensor in filter(is_external, _held_by(model.graph.node)):
        embed(tensor, folder)
    tensors = list(model.graph.initializer)
    heads = [_up_to_external_data(tensor) for tensor in tensors]
    model.graph.ClearField("initializer")
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    size = len(graph) + sum(map(len, heads)) + sum(map(byte_size, filter(is_external, tensors)))
    with path.open("wb") as file:
        file.write(model.SerializeToString())
        file.write(field_head(onnx.ModelProto.GRAPH_FIELD_NUMBER, size) + graph)
        for tensor, head in zip(tensors, heads, strict=True):
            file.write(head)
            if is_external(tensor):  # Mapped only now, since each map keeps a file open.
                file.write(_raw(tensor, folder).data)


def _up_to_external_data(tensor: TensorProto) -> bytes:
    """An initialiser as a field of its graph. Only data that lies in another file is to follow."""
    if not is_external(tensor):
        own, size = tensor.SerializeToString(), 0
    else:
        bare, size = TensorProto(), byte_size(tensor)
        bare.CopyFrom(tensor)
        bare.ClearField("external_data")
        bare.ClearField("data_location")
        own = bare.SerializeToString() + field_head(TensorProto.RAW_DATA_FIELD_NUMBER, size)
    return field_head(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(own) + size) + own


class WeightFile:
    """A file that weights are appended to."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def take(self, tensor: TensorProto, folder: Path) -> None:
        """Moves a large tensor's data here, out of the model or out of a file in `folder`."""
        if is_external(tensor):
            self._append(tensor, _raw(tensor, folder).data)
        elif byte_size(tensor) >= INLINE_BYTES and tensor.data_type not in _NEVER_MOVED_OUT:
            self.move_out(tensor)

    def move_out(self, tensor: TensorProto) -> None:
        if tensor.HasField("raw_data"):
            self._append(tensor, tensor.raw_data)
            tensor.ClearField("raw_data")

    def store(self, name: str, array: np.ndarray) -> TensorProto:
        if array.nbytes < INLINE_BYTES:
            return numpy_helper.from_array(array, name)
        tensor = TensorProto(name=name, dims=array.shape, data_type=onnx_type(array.dtype))
        self._append(tensor, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return tensor

    def _append(self, tensor: TensorProto, data: bytes | memoryview) -> None:
        with self.path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": self.path.name, "offset": file.tell(), "length": len(data)}
            file.write(data)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.ClearField("external_data")
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))


def _place(tensor: TensorProto) -> tuple[str, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        return entries["location"], int(entries.get("offset") or 0)
    except (KeyError, ValueError):
        raise InputError(
            f"The model does not say where its weight '{tensor.name}' is stored.", EXPORT_AGAIN
        ) from None


def _raw(tensor: TensorProto, folder: Path) -> np.ndarray:
    location, offset = _place(tensor)
    if not byte_size(tensor):
        return np.empty(0, np.uint8)
    return np.asarray(np.memmap(folder / location, np.uint8, "r", offset, byte_size(tensor)))
