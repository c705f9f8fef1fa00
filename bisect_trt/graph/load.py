"""Reads a model file, refuses what is broken, and makes the working copy of it."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from bisect_trt.core.experiment import Shape
from bisect_trt.errors import InputError, first_line
from bisect_trt.graph import weights
from bisect_trt.graph.index import EXPORT_AGAIN, Graph, all_nodes, bodies
from bisect_trt.graph.saved import SavedFile, changes_needed, modernised
from bisect_trt.graph.types import fixed_shape, formal_at, infer_types, numpy_type, schema_of
from bisect_trt.graph.wire_format import nests_deeper
from bisect_trt.system.limits import MAX_MODEL_FILE_BYTES, MAX_NESTING, MAX_NODES, check_tensor_size

_INLINE_WEIGHTS = "weights.bin"
_FROM_TORCH = "a PyTorch file", "Export the model with torch.onnx.export, and give that file."
_AN_ENGINE = (
    "a built TensorRT engine",
    "Give the ONNX file that it was built from, and add --engine FILE to check this one too.",
)
# By suffix, and by first bytes.
_OTHER_FORMATS: dict[object, tuple[str, str]] = {
    **dict.fromkeys((".pt", ".pt2", ".pth", ".ckpt", ".safetensors"), _FROM_TORCH),
    **dict.fromkeys((".engine", ".plan", ".trt", b"ptrt", b"ftrt"), _AN_ENGINE),
    b"PK\x03\x04": ("a ZIP archive, as PyTorch saves", _FROM_TORCH[1]),
}


def read_model(path: Path) -> onnx.ModelProto:
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(
                f"{path} is a pipe or a device, and the engine must read the model again.",
                "Save the model as a file, and give that.",
            )
        with path.open("rb") as file:
            size = path.stat().st_size
            too_large = size > MAX_MODEL_FILE_BYTES
            # Mapped, since a copy would take as long as the parsing.
            content = np.memmap(file, np.uint8, "r").data if size else memoryview(b"")
    except OSError as error:
        raise InputError(
            f"Cannot read the model {path}: {error.strerror}.", "Check the path."
        ) from error
    try:
        model = onnx.ModelProto.FromString(b"" if too_large else content)
    except DecodeError:
        model = onnx.ModelProto()
    if model.HasField("graph") and model.opset_import:
        return model
    start = bytes(content[:64])
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a model.", "Run `git lfs pull`.")
    if other := _OTHER_FORMATS.get(path.suffix.lower()) or _OTHER_FORMATS.get(start[:4]):
        raise InputError(f"{path} is {other[0]}, not an ONNX model.", other[1])
    if not too_large and _nests_too_deep(content):
        raise _too_deep()
    if too_large:
        raise InputError(
            f"{path} is over 2 GiB, which no ONNX file can be.",
            "Export it again with its weights as external data.",
        )
    raise InputError(
        f"{path} is not an ONNX model, or it is truncated.", "Copy or export it again."
    )


def _nests_too_deep(content: memoryview) -> bool:
    """Protobuf refuses such a model as it refuses a damaged one."""
    kinds = onnx.ModelProto.DESCRIPTOR, onnx.GraphProto.DESCRIPTOR
    try:
        return nests_deeper(content, range(len(content)), *kinds, limit=MAX_NESTING + 1)
    except (ValueError, IndexError):
        return False


def _too_deep() -> InputError:
    return InputError(
        f"The model nests bodies or functions more than {MAX_NESTING} deep, which is the limit.",
        "Export it with fewer levels of If, Loop or Scan.",
    )


def prepare(
    model: onnx.ModelProto,
    path: Path,
    scratch: Path,
    *,
    own_weights: bool = False,
    edited: bool = False,
    plugins: Collection[str] = (),
    definitions: Sequence[onnx.FunctionProto] = (),
) -> Graph:
    """Takes over `model`, which was read from `path`, and makes it our working copy.

    `own_weights` copies external data to `scratch` too, so that more can be written beside it.
    A model that was `edited` since it was read has no file to stand for it. Its functions that are
    named in `plugins` are not inlined, and `definitions` join them.
    """
    _check_text(model)
    _check_size(model)
    if not model.graph.output:
        raise InputError("The model has no outputs.", EXPORT_AGAIN)
    _refuse_sparse(model.graph)
    home = folder = weights.data_folder(model, path)
    embedded = []
    for tensor in weights.model_tensors(model):
        _check_tensor(tensor, path.parent, home)
        if weights.is_external(tensor):
            weights.relocate(tensor, path.parent, home)
            if _belongs_inline(tensor):
                weights.embed(tensor, home)
                embedded.append(tensor.name)
    changes = changes_needed(model, embedded, plugins)
    # An engine takes one folder of weights, and the user's is never written to.
    moved = own_weights or not any(map(weights.is_external, weights.model_tensors(model)))
    if moved:
        folder = Path(tempfile.mkdtemp(prefix="weights-", dir=scratch)).resolve()
        inline = weights.WeightFile(folder / _INLINE_WEIGHTS)
        external = weights.WeightFile(folder / "external.bin")
        for tensor in weights.model_tensors(model):
            file = external if weights.is_external(tensor) else inline
            file.take(tensor, home)
        model = onnx.ModelProto.FromString(model.SerializeToString())  # Frees the moved bytes.
    try:
        model = modernised(model, {change.kind: change.names for change in changes})
    except Exception as error:  # These C++ passes raise a different type for each complaint.
        raise InputError(
            f"The model's functions or opset cannot be resolved: {first_line(error)}.", EXPORT_AGAIN
        ) from error
    if definitions:
        model.functions.extend(definitions)
        _check_size(model)
    saved = SavedFile(path.absolute(), home, changes, _INLINE_WEIGHTS if moved else "")
    graph = Graph(model, folder, None if edited else saved)
    check_nodes(graph)
    return graph


def check_inner_tensors(graph: Graph, input_shapes: Mapping[str, Shape]) -> None:
    """Holds each tensor whose size follows from these shapes to the limit for one tensor."""
    types: Mapping[str, onnx.TypeProto] = graph.types
    if any(fixed_shape(value.type) is None for value in graph.inputs.values()):
        types = infer_types(graph.model, graph.nodes, input_shapes)
    for name in graph.written_by(sorted(graph.ancestors(graph.outputs))):
        shape = fixed_shape(types[name]) if name in types else None
        if shape and graph.element_type(name):
            size = math.prod(shape) * numpy_type(graph.element_type(name)).itemsize
            check_tensor_size(f"The tensor '{name}' ({'x'.join(map(str, shape))})", size)


def _belongs_inline(tensor: TensorProto) -> bool:
    """TensorRT parses float64 only inline. One of over 64 MiB would weigh on every experiment."""
    limit = 1 << 26 if tensor.data_type == TensorProto.DOUBLE else weights.INLINE_BYTES
    return weights.byte_size(tensor) < limit


def _check_text(model: onnx.ModelProto) -> None:
    """Protobuf hands back bytes for a name that is not UTF-8."""
    graph = model.graph
    names = [v.name for group in (graph.input, graph.output, graph.initializer) for v in group]
    names += [entry.domain for entry in model.opset_import]
    names += [graph.name, model.producer_name, model.producer_version]
    for node in all_nodes(graph.node):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [attribute.name for attribute in node.attribute]
    if any(isinstance(name, bytes) for name in names):
        raise InputError("The model holds a name that is not valid text.", EXPORT_AGAIN)


def _check_size(model: onnx.ModelProto) -> None:
    """Counts nodes as they will be once functions are inlined, without inlining them."""
    functions = {(function.domain, function.name): function for function in model.functions}
    sizes: dict[tuple[str, str], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise _too_deep()
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type)
            if key in functions and key not in sizes:
                sizes[key] = count(functions[key].node, depth + 1)
            total += sizes.get(key, 1) + sum(count(b.node, depth + 1) for b in bodies(node))
        return total

    if count(model.graph.node, 0) > MAX_NODES:
        raise InputError(f"The model has more than {MAX_NODES:,} nodes.", "Debug it in parts.")


def _check_tensor(tensor: TensorProto, folder: Path, home: Path) -> None:
    known = tensor.data_type in onnx.helper.get_all_tensor_dtypes()
    if not known or any(size < 0 for size in tensor.dims):
        raise InputError(f"The weight '{tensor.name}' has no valid type or shape.", EXPORT_AGAIN)
    check_tensor_size(f"The weight '{tensor.name}'", weights.byte_size(tensor))
    if weights.is_external(tensor):
        weights.check_external(tensor, folder, home)
        return
    try:
        if not tensor.HasField("raw_data"):
            array = numpy_helper.to_array(tensor)
            if array.nbytes >= weights.INLINE_BYTES and array.dtype.kind != "O":
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        elif len(tensor.raw_data) != weights.byte_size(tensor):
            raise ValueError
    except (ValueError, TypeError):
        raise InputError(
            f"The data of the weight '{tensor.name}' does not fill its shape.", EXPORT_AGAIN
        ) from None


def _refuse_sparse(graph: onnx.GraphProto) -> None:
    if graph.sparse_initializer:
        raise InputError(
            "The model has sparse initialisers, which TensorRT does not read.",
            "Export it again with dense weights.",
        )


def check_nodes(graph: Graph) -> None:
    """ONNX's checker, a node at a time: on a whole model it also refuses plugins."""
    known = {0, *onnx.helper.get_all_tensor_dtypes()}
    for name in graph.types:
        if graph.element_type(name) not in known:
            raise InputError(f"The tensor '{name}' has a type that ONNX lacks.", EXPORT_AGAIN)
    context = onnx.checker.C.CheckerContext()
    context.ir_version = graph.model.ir_version
    context.opset_imports = {entry.domain: entry.version for entry in graph.model.opset_import}
    # After an operator that ONNX lacks, types that the model does not state are only a guess.
    stated = {value.name for value in (*graph.model.graph.value_info, *graph.model.graph.output)}
    guessed = graph.descendants(
        index
        for index, node in enumerate(graph.nodes)
        if schema_of(graph.model, node) is None and not stated.issuperset(graph.writes[index])
    )
    for index, node in enumerate(graph.nodes):
        schema = schema_of(graph.model, node)
        if schema is None or schema.deprecated or node.domain == "ai.onnx":
            continue
        try:
            if any(bodies(node)) or any(weights.is_external(a.t) for a in node.attribute):
                _check_attributes(node, schema)
                continue
            onnx.checker.check_node(node, context)
            if index not in guessed and all(map(graph.element_type, graph.reads[index])):
                _check_types(graph, node, schema)
        except (onnx.checker.ValidationError, TypeError) as error:
            raise InputError(
                f"The node '{node.name}' is not valid ONNX: {first_line(error)}.", EXPORT_AGAIN
            ) from error


def _check_attributes(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    """For a node that the checker cannot take alone, as it refers to things outside itself."""
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, formal in schema.attributes.items():
        if (formal.required or name in given) and given.get(name) != int(formal.type):  # type: ignore[call-overload]
            raise TypeError(f"its attribute '{name}' is missing or has the wrong type")


def _check_types(graph: Graph, node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    """Only types that must be equal: engines accept more types than a schema lists."""
    bound: dict[str, int] = {}
    for position, name in enumerate(node.input):
        formal = formal_at(schema.inputs, position)
        element = graph.element_type(name)
        if name and formal.is_homogeneous and bound.setdefault(formal.type_str, element) != element:
            first, second = map(TensorProto.DataType.Name, (bound[formal.type_str], element))
            raise TypeError(f"its inputs mix {first} and {second}")
