"""How the versions of trtexec differ, going by its source in NVIDIA's release branches."""

from __future__ import annotations

import re

from bisect_trt.core.options import parse_size

Release = tuple[int, ...]

# Of the flags that we honour: the first release that has each, and the first that lacks it again.
_SPANS: dict[str, tuple[Release, Release]] = {
    name: span
    for names, span in {
        "workspace": ((0,), (10,)),
        "fp16 int8 best layerPrecisions layerOutputTypes precisionConstraints": ((0,), (11,)),
        "builderOptimizationLevel maxAuxStreams staticPlugins dynamicPlugins": ((8, 6), (99,)),
        "fp8": ((8, 6), (11,)),
        "bf16": ((9,), (11,)),
        "stronglyTyped profile useProfile": ((9,), (99,)),
        "int4": ((10, 1), (11,)),
    }.items()
    for name in names.split()
}


def has_flag(release: Release, name: str) -> bool:
    since, until = _SPANS.get(name, ((0,), (99,)))
    return since <= release < until


def has_tactic_source(release: Release, name: str) -> bool:
    return release < (11,) or not name.startswith(("CUBLAS", "CUDNN"))


def has_patterns(release: Release) -> bool:
    """Whether `*` can be part of a layer's name. Before that, it can only be the whole."""
    return release >= (9,)


def pool_bytes(release: Release, text: str) -> int:
    """What that trtexec makes of a size, which need not be what `parse_size` makes of it."""
    meant, text = parse_size(text), text.strip().lower()
    if text[-1].isdigit():
        return meant
    number = re.split(r"[^\d.]", text)[0]
    if release < (10,):  # The unit is ignored.
        return parse_size(number)
    size = parse_size(number + text[-1])  # Only the last letter counts, so MiB is bytes.
    return size << 20 if release < (10, 1) else size  # 10.0 then takes those bytes for MiB.
