"""Expands an operator into the function body that ONNX defines for its opset and attributes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import onnx
import onnx.inliner
from onnx import helper

from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.graph.inline import inline
from bisect_trt.graph.site import NotApplicableError, Site, require
from bisect_trt.graph.types import opset_of, schema_of

_LOCAL, _AXES = "local", "/axes"
# These bodies squeeze with no axes, which loses a batch of one and cannot take a dynamic one.
_SQUEEZED_AXES = {"AffineGrid": [1]}


def expand(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    return editor.replace(names, lambda site: _expanded(site, graph.model))


def body_opsets(schema: onnx.defs.OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]


def _expanded(site: Site, model: onnx.ModelProto) -> list[str]:
    call = onnx.NodeProto(op_type=site.node.op_type, domain=_LOCAL, attribute=site.node.attribute)
    call.input.extend(name and f"in{i}" for i, name in enumerate(site.inputs))
    call.output.extend(name and f"out{i}" for i, name in enumerate(site.node.output))
    schema = schema_of(model, site.node)
    if schema is None:
        raise NotApplicableError
    function = _function(site, schema, opset_of(model, site.node.domain))
    stated = {attribute.name for attribute in call.attribute}
    defaults = (a.default_value for name, a in schema.attributes.items() if name not in stated)
    call.attribute.extend(value for value in defaults if value.name)

    function.domain = _LOCAL
    function.ClearField("opset_import")
    function.opset_import.extend(model.opset_import)
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names if name]
        for names in (call.input, call.output)
    )
    alone = helper.make_model(
        helper.make_graph([call], "call", inputs, outputs),
        opset_imports=[*model.opset_import, helper.make_opsetid(_LOCAL, 1)],
        functions=[function],
    )
    inlined = onnx.inliner.inline_local_functions(alone)
    body = inlined.graph
    require({name for node in body.node for name in node.output} >= set(call.output) - {""})
    given = dict(zip(call.input, site.inputs, strict=True))
    for value in body.input:
        with contextlib.suppress(NotApplicableError):
            value.type.CopyFrom(_type_of(site, given[value.name]))
    _drop_idle_casts(inlined)
    if axes := _SQUEEZED_AXES.get(call.op_type):
        given[_AXES] = site.integers(axes)
        for node in all_nodes(body.node):
            if node.op_type == "Squeeze" and len(node.input) == 1:
                node.input.append(_AXES)
    results = iter(inline(site, body, given))
    # The last node takes over the operator's name, which would mislead if it were refused too.
    return [name and site.op("Identity", next(results)) for name in call.output]


def _drop_idle_casts(model: onnx.ModelProto) -> None:
    """ONNX Runtime 1.30 fails to load some models that cast FP16 to FP16."""
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*typed.input, *typed.value_info)}
    for node in model.graph.node:
        wanted = next((each.i for each in node.attribute if each.name == "to"), None)
        if node.op_type == "Cast" and wanted == types.get(node.input[0], 0):
            node.op_type = "Identity"
            node.ClearField("attribute")


def _function(site: Site, schema: onnx.defs.OpSchema, opset: int) -> onnx.FunctionProto:
    version = max((each for each in body_opsets(schema) if each <= opset), default=0)
    require(version)
    text = b""
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [_type_of(site, name).SerializeToString() for name in site.inputs]
        with contextlib.suppress(RuntimeError, ValueError):  # It has no body for this form.
            text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, site.node.SerializeToString(), types
            )
    function = onnx.FunctionProto.FromString(text)
    require(function.node)
    return function


def _type_of(site: Site, tensor: str) -> onnx.TypeProto:
    if not tensor:
        return onnx.TypeProto()
    element, dims = site.element_type(tensor), None
    with contextlib.suppress(NotApplicableError):
        dims = [size if isinstance(size, int) else None for size in site.dimensions(tensor)]
    return helper.make_tensor_type_proto(element, dims)
