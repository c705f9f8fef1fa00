"""The trtexec flags with which a fix is built."""

from __future__ import annotations

from collections.abc import Sequence

from bisect_trt.experiment import BuildConfig, Profile
from bisect_trt.inputs.trtexec import show_config, show_shapes


def build_flags(config: BuildConfig, profiles: Sequence[Profile]) -> tuple[str, ...]:
    flags = show_config(config)
    for number, profile in enumerate(profiles):
        flags += [f"--profile={number}"] * (len(profiles) > 1)
        for position, bound in enumerate(("min", "opt", "max")):
            shapes = {n: (span.values or span.shapes)[position] for n, span in profile.items()}
            flags.append(f"--{bound}Shapes={show_shapes(shapes)}")
    return tuple(flags)


def layer_precision_flags(precision: str, nodes: Sequence[str]) -> tuple[str, ...]:
    """For weakly typed TensorRT, which keeps layers in FP32 without any change to the model."""
    if not nodes:
        return ()
    layers = ",".join(f"{name}:fp32" for name in nodes)
    return (
        f"--{precision}",
        "--precisionConstraints=obey",
        f"--layerPrecisions={layers}",
        f"--layerOutputTypes={layers}",
    )
