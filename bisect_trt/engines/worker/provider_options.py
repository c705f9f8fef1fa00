"""Our build settings, as the options of ONNX Runtime's two TensorRT providers."""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

CLASSIC = "TensorrtExecutionProvider"
# The provider for TensorRT-RTX has no option for these, and refuses any that it does not know.
RTX_LACKS = ("optimization_level", "sparse_weights", "plugins", "timing_cache")
# The classic provider's Python interface refuses the 1 and 0 that its C interface takes.
_SWITCHES = {"1": "True", "true": "True", "0": "False", "false": "False"}


def as_flags(given: Sequence[str]) -> dict[str, Any]:
    """The fields of a request, for options as KEY=VALUE. Those that we have a flag for become it.

    The search has to know the precision, and each cut needs a profile for inputs of its own.
    """
    fields: dict[str, Any] = {"provider_option": []}
    for option in given:
        key, _, value = option.partition("=")
        precision = re.fullmatch(r"trt_(fp16|bf16)_enable", key)
        if precision and _SWITCHES.get(value, value) == "True":
            fields[precision[1]] = True
        elif value and (bound := re.fullmatch(r"(?:trt|nv)_profile_(min|opt|max)_shapes", key)):
            fields[f"{bound[1]}_shapes"] = [value]
        else:
            fields["provider_option"].append(option)
    return fields


def provider_options(
    provider: str, config: Mapping[str, Any], precision_flag: str, ranges: Mapping[str, Sequence]
) -> dict[str, str]:
    """`config` is a BuildConfig's fields, and `ranges` each dynamic input's three shapes."""
    prefix = "trt" if provider == CLASSIC else "nv"
    options = {}
    for index, bound in enumerate(("min", "opt", "max") if ranges else ()):
        options[f"{prefix}_profile_{bound}_shapes"] = ",".join(
            f"{name}:{'x'.join(map(str, shapes[index]))}" for name, shapes in ranges.items()
        )
    if config["workspace_bytes"] is not None:
        options[f"{prefix}_max_workspace_size"] = str(config["workspace_bytes"])
    if provider != CLASSIC:
        return {**options, **dict(config["provider_options"])}

    if config["optimization_level"] is not None:
        options["trt_builder_optimization_level"] = str(config["optimization_level"])
    if precision_flag:
        options[f"trt_{precision_flag}_enable"] = "True"
    if precision_flag and config["also_bf16"]:
        options["trt_bf16_enable"] = "True"
    if config["sparse_weights"]:
        options["trt_sparsity_enable"] = "True"
    if config["plugins"]:
        options["trt_extra_plugin_lib_paths"] = ";".join(config["plugins"])
    for key, value in config["provider_options"]:
        options[key] = _SWITCHES.get(value, value) if key.endswith("_enable") else value
    return options
