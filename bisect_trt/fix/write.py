"""Writes the fixed model. It appears whole or not at all, and never over another file."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx

from bisect_trt.errors import InputError
from bisect_trt.graph import weights
from bisect_trt.graph.extract import DEFINITIONS
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.load import prepare, read_model
from bisect_trt.numerics.evaluation import Fact
from bisect_trt.system.destinations import behind_links, check_writable, is_stream, write_whole
from bisect_trt.system.limits import MAX_MODEL_FILE_BYTES
from bisect_trt.system.scratch import scratch_folder

_MOST_INLINE_BYTES = MAX_MODEL_FILE_BYTES * 3 // 4


def check_free(path: Path) -> None:
    check_writable(path, "-o")
    if is_stream(path):
        return
    for taken in filter(os.path.lexists, (behind_links(path), _weights_path(behind_links(path)))):
        raise InputError(f"{taken} exists, and `fix` never overwrites.", "Give -o a new name.")


@contextlib.contextmanager
def staged(graph: Graph, surveys: Sequence[Mapping[str, Fact]], path: Path) -> Iterator[Path]:
    """Yields the file for a last check, and then moves it to `path`.

    `surveys` tell the shapes that the tensors really had.
    """
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    model.graph.ClearField("node")
    model.graph.node.extend(graph.nodes)  # In running order, which ONNX asks for.
    own = [function for function in graph.model.functions if function.domain != DEFINITIONS]
    model.ClearField("functions")
    if {function.name for function in own} & {node.op_type for node in all_nodes(graph.nodes)}:
        model.functions.extend(own)
    for value in (*model.graph.output, *model.graph.value_info):
        _correct_shape(value, [facts[value.name].shape for facts in surveys if value.name in facts])
    tensors = list(filter(weights.is_external, weights.all_tensors(model.graph)))
    inline = model.ByteSize() + sum(map(weights.byte_size, tensors)) <= _MOST_INLINE_BYTES

    with scratch_folder(inside=path.absolute().parent) as folder:
        file = weights.WeightFile(Path(folder, _weights_path(path).name))
        if inline:
            weights.save_with_weights(model, graph.weights_folder, Path(folder, path.name))
        else:
            for tensor in tensors:
                file.take(tensor, graph.weights_folder)
            Path(folder, path.name).write_bytes(model.SerializeToString())
        yield Path(folder, path.name)
        check_free(path)
        if not inline:
            shutil.move(file.path, _weights_path(path))
        shutil.move(Path(folder, path.name), path)


@contextlib.contextmanager
def staged_text(text: str, path: Path) -> Iterator[None]:
    check_free(path)
    yield
    write_whole(path, text.encode())


def reopened(file: Path, like: Graph, scratch: Path) -> Graph:
    """Reads a staged file as a user's is read, with the definitions that `like` has."""
    functions = like.model.functions
    beside = [function for function in functions if function.domain == DEFINITIONS]
    plugins = {function.name for function in functions}
    return prepare(read_model(file), file, scratch, plugins=plugins, definitions=beside)


def _weights_path(path: Path) -> Path:
    return path.with_name(path.name + ".data")


def _correct_shape(value: onnx.ValueInfoProto, seen: Sequence[tuple[int, ...]]) -> None:
    """A profile that frees an input's dimension leaves annotated sizes stale."""
    if not seen or not value.type.HasField("tensor_type"):
        return
    shape = value.type.tensor_type.shape
    shape.SetInParent()
    if len(shape.dim) != len(seen[0]):
        shape.ClearField("dim")
        for _ in seen[0]:
            shape.dim.add()
    for dim, sizes in zip(shape.dim, zip(*seen, strict=False), strict=False):
        if dim.HasField("dim_value") and set(sizes) != {dim.dim_value}:
            dim.Clear()
