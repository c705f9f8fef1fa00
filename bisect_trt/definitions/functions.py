"""The user's own definitions: ONNX functions, in the model or in a file beside it."""

from __future__ import annotations

import mmap
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.parser
import onnx.version_converter
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from bisect_trt.errors import InputError, first_line
from bisect_trt.graph import weights
from bisect_trt.graph.extract import DEFINITIONS
from bisect_trt.graph.index import all_nodes
from bisect_trt.graph.inline import inline
from bisect_trt.graph.site import NotApplicableError, Site
from bisect_trt.graph.types import is_standard, opset_of

_MOST_BYTES = 1 << 26
_PLUGIN_ATTRIBUTES = ("plugin_version", "plugin_namespace")
_LITERAL_TYPES = {"value_int": np.int64, "value_float": np.float32}
_SEE_THE_MANUAL = "docs/guides/plugins.md shows how to write one."


def read_functions(path: Path) -> list[onnx.FunctionProto]:
    """From one function in ONNX's text format, or from a model in either format."""
    try:
        if not path.is_file() or path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is not a file of up to 64 MiB.", "Check the path.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    found = _parsed(content, path)
    if not found:
        raise InputError(f"{path} holds no ONNX function.", _SEE_THE_MANUAL)
    if any(map(weights.is_external, weights.model_tensors(onnx.ModelProto(functions=found)))):
        raise InputError(f"A function in {path} has external data.", "Save it in one file.")
    own = {(function.domain, function.name) for function in found}
    for function in found:
        function.domain = DEFINITIONS
        function.opset_import.add(domain=DEFINITIONS, version=1)
        for node in all_nodes(function.node):
            if (node.domain, node.op_type) in own:
                node.domain = DEFINITIONS
    return found


def standing_for_plugins(
    model: onnx.ModelProto, known: Collection[str], libraries: Sequence[str]
) -> set[str]:
    """The model's functions for which TensorRT may have a plugin, which it would then prefer.

    A library holds the name of each of its plugins. Where it only shares a word with a function,
    that function is judged as one node, and no harm is done.
    """
    names = {function.name for function in model.functions}
    nodes = all_nodes([*model.graph.node, *(n for f in model.functions for n in f.node)])
    marked = {n.op_type for n in nodes if any(a.name in _PLUGIN_ATTRIBUTES for a in n.attribute)}
    held = (name for library in libraries for name in _named_in(Path(library), names))
    return names & {*known, *marked, *held}


def function_for(node: onnx.NodeProto, model: onnx.ModelProto) -> onnx.FunctionProto | None:
    """One from a file beside the model comes first."""
    named = [function for function in model.functions if function.name == node.op_type]
    return min(named, key=lambda function: function.domain != DEFINITIONS, default=None)


def inlined(site: Site, function: onnx.FunctionProto, model: onnx.ModelProto) -> list[str]:
    """The function's nodes at the site, in the opset of `model`, which gains any other domain."""
    node = site.node
    if len(node.input) > len(function.input) or len(node.output) > len(function.output):
        raise InputError(
            f"The definition of {node.op_type} has fewer inputs or outputs than '{node.name}'.",
            "Give it one for each, in the same order.",
        )
    inputs = [name and f"in{position}" for position, name in enumerate(site.inputs)]
    try:
        alone = onnx.inliner.inline_local_functions(_call(site, function, inputs, model))
    except Exception as error:  # This C++ pass raises a different type for each complaint.
        raise InputError(
            f"The definition of {node.op_type} does not fit the model: {_complaint(error)}.",
            "Check its operators and attributes.",
        ) from error
    if opset_of(alone) != site.opset:
        alone = _in_opset(alone, site.opset, node.op_type)
    imported = {entry.domain for entry in model.opset_import} | {"", "ai.onnx", function.domain}
    model.opset_import.extend(e for e in alone.opset_import if e.domain not in imported)
    return inline(site, alone.graph, dict(zip(inputs, site.inputs, strict=True)))


def _in_opset(model: onnx.ModelProto, opset: int, plugin: str) -> onnx.ModelProto:
    own, nodes = opset_of(model), list(all_nodes(model.graph.node))
    for node in nodes:
        if node.op_type == "Constant" and node.attribute:
            _as_tensor(node.attribute[0])
    try:
        return onnx.version_converter.convert_version(model, opset)
    except Exception as error:  # This C++ pass raises a different type for each complaint.
        used = dict.fromkeys(node.op_type for node in nodes if is_standard(node))
        lacking = [op_type for op_type in used if not onnx.defs.has(op_type, opset)]
        why = f"that opset has no {' or '.join(lacking)}" if lacking else _complaint(error)
        raise InputError(
            f"The definition of {plugin} is for opset {own}, and cannot be converted to the "
            f"model's opset {opset}: {why}.",
            f"Export the model with opset {own}, or write the definition for opset {opset}.",
        ) from error


def _as_tensor(value: onnx.AttributeProto) -> None:
    """ONNX's converter reads a Constant only in the form `value`."""
    if dtype := _LITERAL_TYPES.get(value.name.removesuffix("s")):
        array = np.array(helper.get_attribute_value(value), dtype)
        value.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))


def _complaint(error: Exception) -> str:
    """Without the place in ONNX's source and the text of its assertion."""
    return first_line(str(error).rpartition("` failed: ")[2] or error)


def _call(
    site: Site, function: onnx.FunctionProto, inputs: list[str], model: onnx.ModelProto
) -> onnx.ModelProto:
    """A model of the one node, in the function's opset."""
    outputs = [f"out{position}" for position in range(len(site.node.output))]
    call = helper.make_node(function.name, inputs, outputs, domain=function.domain)
    stated = {attribute.name: attribute for attribute in site.node.attribute}
    call.attribute.extend({**{a.name: a for a in function.attribute_proto}, **stated}.values())
    part = onnx.GraphProto(name="call", node=[call])
    part.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for inner, outer in zip(inputs, site.inputs, strict=True):
        if inner:
            part.input.append(_described(site, inner, outer))
    opsets = {"": site.opset, function.domain: 1}
    opsets.update((entry.domain, entry.version) for entry in function.opset_import)
    return helper.make_model(
        part,
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        functions=model.functions,
    )


def _described(site: Site, name: str, tensor: str) -> onnx.ValueInfoProto:
    """The converter needs some types and ranks, and does without the others."""
    try:
        rank = site.rank(tensor)
        return helper.make_tensor_value_info(name, site.element_type(tensor), [None] * rank)
    except NotApplicableError:
        return onnx.ValueInfoProto(name=name)


def _parsed(content: bytes, path: Path) -> list[onnx.FunctionProto]:
    try:
        model = onnx.ModelProto.FromString(content)
        if model.HasField("graph") or model.functions:
            return list(model.functions)
    except DecodeError:
        pass
    text = content.decode(errors="replace")
    try:
        if "ir_version" in text:
            return list(onnx.parser.parse_model(text).functions)
        return [onnx.parser.parse_function(text)]
    except (onnx.parser.ParseError, ValueError, IndexError) as error:
        said = " ".join(str(error).replace("\\n", " ").split())[:200]
        raise InputError(f"{path} is not an ONNX function: {said}.", _SEE_THE_MANUAL) from error


def _named_in(library: Path, names: Iterable[str]) -> list[str]:
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as m:
            return [name for name in names if m.find(name.encode() + b"\0") >= 0]
    except (OSError, ValueError):  # The engine says what is wrong with the library.
        return []
