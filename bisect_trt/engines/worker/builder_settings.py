"""Applies the settings that go by name, as trtexec does. It imports nothing of ours.

A bundle that needs one of them has a copy of this file beside its script.
"""

from __future__ import annotations

from typing import Any, Mapping

# As a BuildConfig names them.
SETTINGS = (
    *("precision_constraints", "layer_precisions", "layer_output_types"),
    *("tactic_sources", "max_aux_streams", "tactic_shared_bytes"),
)
_TYPES = {"fp32": "FLOAT", "fp16": "HALF"}
_FLOATS = ("FLOAT", "HALF", "BF16")


def pairs(text: str | None) -> dict[str, str]:
    """Of NAME:TYPE,NAME:TYPE."""
    entries = (entry.rpartition(":") for entry in (text or "").split(",") if entry)
    return {name.strip("'"): value for name, _, value in entries}


def matches(pattern: str, name: str) -> bool:
    start, wildcard, end = pattern.partition("*")
    fits = name.startswith(start) and name[len(start) :].endswith(end)
    return name == pattern or bool(wildcard and fits)


def pattern_for(patterns: Mapping[str, str], name: str) -> str | None:
    """The name itself, or else the longest that fits. Of those, trtexec takes any."""
    fitting = (pattern for pattern in patterns if matches(pattern, name))
    return name if name in patterns else max(fitting, key=len, default=None)


def sources_in(text: str | None) -> dict[str, bool]:
    """Of +CUBLAS,-CUDNN: whether each is switched on."""
    entries = filter(None, (text or "").upper().replace("CUBLASLT", "CUBLAS_LT").split(","))
    return {entry[1:]: entry[0] == "+" for entry in entries}


def apply(trt: Any, network: Any, config: Any, settings: Mapping[str, Any]) -> None:
    for name, on in sources_in(settings.get("tactic_sources")).items():
        bit = 1 << int(getattr(trt.TacticSource, name)) if hasattr(trt.TacticSource, name) else 0
        sources = config.get_tactic_sources()
        config.set_tactic_sources(sources | bit if on else sources & ~bit)
    if settings.get("max_aux_streams") is not None:
        config.max_aux_streams = settings["max_aux_streams"]
    if settings.get("tactic_shared_bytes") is not None:
        pool = trt.MemoryPoolType.TACTIC_SHARED_MEMORY
        config.set_memory_pool_limit(pool, settings["tactic_shared_bytes"])
    if not hasattr(trt.BuilderFlag, "FP16") or settings.get("strongly_typed"):
        return  # The model that it was given holds the types.

    types = dict(settings.get("interface_types", ()))
    ends = [network.get_input(index) for index in range(network.num_inputs)]
    for tensor in ends + [network.get_output(index) for index in range(network.num_outputs)]:
        if tensor.name in types:
            tensor.dtype = _type(trt, types[tensor.name])
    if how := settings.get("precision_constraints"):
        if not config.get_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS):
            config.set_flag(getattr(trt.BuilderFlag, f"{how.upper()}_PRECISION_CONSTRAINTS"))
        precisions, outputs = (pairs(settings.get(name)) for name in SETTINGS[1:3])
        for layer in network:
            _constrain(trt, layer, precisions, outputs)


def _constrain(trt: Any, layer: Any, precisions: dict[str, str], outputs: dict[str, str]) -> None:
    """A pattern passes over layers that work on shapes or integers. A name does not."""
    made = [layer.get_output(index) for index in range(layer.num_outputs)]
    floats = [tensor.dtype.name in _FLOATS and not tensor.is_shape_tensor for tensor in made]
    pattern = pattern_for(precisions, layer.name)
    if pattern and (pattern == layer.name or any(floats)):
        layer.precision = _type(trt, precisions[pattern])
    if pattern := pattern_for(outputs, layer.name):
        # Whatever a pattern asks for, trtexec gives the type of the bare wildcard, or else FP32.
        asked = outputs[pattern] if pattern == layer.name else outputs.get("*", "fp32")
        types = asked.split("+")
        for index in range(len(made)):
            if pattern == layer.name or floats[index]:
                layer.set_output_type(index, _type(trt, types[min(index, len(types) - 1)]))


def _type(trt: Any, name: str) -> Any:
    return getattr(trt.DataType, _TYPES.get(name, name.upper()))
