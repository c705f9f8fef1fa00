"""A model's inputs and outputs as the input readers need them, and its profiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from bisect_trt.core.experiment import Profile, Span
from bisect_trt.errors import InputError
from bisect_trt.graph.index import Graph
from bisect_trt.graph.modules import Modules
from bisect_trt.graph.types import dimensions, numpy_type
from bisect_trt.inputs.bind import Interface, Sample
from bisect_trt.inputs.conform import Slot, show_shape
from bisect_trt.inputs.indices import table_size
from bisect_trt.inputs.shapes import Bounds

_TAKES_A_SHAPE = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Resize": 3}


def interface_of(graph: Graph) -> Interface:
    inputs = []
    for name, value in graph.inputs.items():
        if not value.type.tensor_type.elem_type:
            raise InputError(
                f"The input '{name}' is not a tensor of a known type, and TensorRT takes no other.",
                "Export the model with tensors for inputs.",
            )
        dtype = numpy_type(value.type.tensor_type.elem_type)
        table = table_size(graph, name) if dtype.kind in "iu" else None
        readers = frozenset(
            (graph.nodes[reader].op_type, graph.reads[reader].index(name))
            for reader in graph.consumers.get(name, ())
        )
        mask = "mask" in name.lower()
        inputs.append(Slot(name, dtype, dimensions(value.type), table, mask, readers))
    outputs = [
        Slot(
            name, numpy_type(graph.element_type(name) or onnx.TensorProto.FLOAT), dimensions(v.type)
        )
        for name, v in graph.declared_outputs.items()
    ]
    listed = [value.name for value in graph.model.graph.input if value.name in graph.initializers]
    modules = Modules(graph)

    def is_inner(name: str) -> bool:
        return name in graph.producer or bool(modules.nodes(name))

    return Interface(inputs, outputs, listed, is_inner)


def apply_profiles(
    model: onnx.ModelProto, bounds: Sequence[Mapping[str, Bounds]], notes: list[str]
) -> tuple[Profile, ...]:
    """Frees each fixed input dimension that a profile moves."""
    inputs = {value.name: value for value in model.graph.input}
    profiles = []
    for ranges in bounds:
        profile = {}
        for name, shapes in ranges.items():
            dims = dimensions(inputs[name].type)
            if dims is not None and _holds_a_shape(model, inputs[name], shapes):
                fixed = tuple(len(shapes[0]) for _ in dims)
                profile[name] = Span((fixed, fixed, fixed), shapes)
                continue
            if dims is not None and len(dims) != len(shapes[0]):
                raise InputError(
                    f"The input '{name}' is {show_shape(dims)}, but its profile has "
                    f"{show_shape(shapes[1])}.",
                    "Give one size for each dimension.",
                )
            for axis, dim in enumerate(dims or ()):
                if isinstance(dim, int) and any(shape[axis] != dim for shape in shapes):
                    inputs[name].type.tensor_type.shape.dim[axis].dim_param = f"{name}_{axis}"
                    notes.append(
                        f"Dimension {axis} of '{name}' is fixed at {dim} in the model, "
                        "and was freed for the profile."
                    )
            profile[name] = Span(shapes)
        profiles.append(profile)
    return tuple(profiles)


def check_profiles(interface: Interface, profiles: Sequence[Profile]) -> None:
    for profile in profiles:
        moving = {
            dim: slot.name
            for slot in interface.inputs
            if slot.name in profile
            for dim, *sizes in zip(slot.dims or (), *profile[slot.name].shapes, strict=False)
            if dim != "?" and len(set(sizes)) > 1
        }
        for slot in interface.inputs:
            shared = [dim for dim in slot.dims or () if dim in moving]
            if shared and slot.name not in profile:
                raise InputError(
                    f"The input '{slot.name}' shares its dimension '{shared[0]}' with "
                    f"'{moving[shared[0]]}', but has no shapes in the profile.",
                    "Add it to the min, opt and max shapes.",
                )


def covering_profile(samples: Sequence[Sample]) -> tuple[Profile, ...]:
    """One profile that holds every sample, if their shapes differ."""
    profile = {}
    for name in samples[0].feeds:
        shapes = [sample.feeds[name].shape for sample in samples]
        if len(set(shapes)) > 1 and len(set(map(len, shapes))) == 1:
            low, high = (tuple(pick(shapes, axis=0).tolist()) for pick in (np.min, np.max))
            profile[name] = Span((low, high, high))
    return (profile,) if profile else ()


def _holds_a_shape(model: onnx.ModelProto, value: onnx.ValueInfoProto, shapes: Bounds) -> bool:
    """For such an input, trtexec's shape flags give its values."""
    dims = dimensions(value.type) or ()
    integer = value.type.tensor_type.elem_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
    if not integer or dims not in ((), (len(shapes[0]),)):
        return False
    return len(dims) != len(shapes[0]) or any(
        node.input[_TAKES_A_SHAPE[node.op_type] :][:1] == [value.name]
        for node in model.graph.node
        if node.op_type in _TAKES_A_SHAPE
    )
