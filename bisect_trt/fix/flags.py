"""The trtexec flags with which a fix is built."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import onnx

from bisect_trt.core.experiment import BuildConfig, EngineInfo, Profile
from bisect_trt.engines.worker.builder_settings import pairs
from bisect_trt.graph.index import Graph
from bisect_trt.graph.precision import can_widen
from bisect_trt.inputs.trtexec import show_shapes
from bisect_trt.inputs.trtexec_versions import has_flag
from bisect_trt.session.commands import trtexec_flags

_UNSPEAKABLE = re.compile(r"[,'*]")  # trtexec has no way to escape these in a layer's name.


def build_flags(
    config: BuildConfig, profiles: Sequence[Profile], engine: EngineInfo, graph: Graph
) -> tuple[str, ...]:
    flags = trtexec_flags(config, engine, graph)
    profiles = profiles if takes_profiles(engine) else profiles[:1]
    for number, profile in enumerate(profiles):
        if len(profiles) > 1:
            flags.append(f"--profile={number}")
        for position, bound in enumerate(("min", "opt", "max")):
            shapes = {n: (span.values or span.shapes)[position] for n, span in profile.items()}
            flags.append(f"--{bound}Shapes={show_shapes(shapes)}")
    return tuple(flags)


def takes_profiles(engine: EngineInfo) -> bool:
    return not engine.release or has_flag(engine.release, "profile")


def constrained(config: BuildConfig, graph: Graph, names: Collection[str]) -> BuildConfig:
    """Holds these nodes in FP32 too, as a weakly typed builder can with no change to the model."""
    held = [n.name for i, n in enumerate(graph.nodes) if n.name in names and can_widen(graph, i)]
    if not held:
        return config
    settings = {
        setting: ",".join(
            map(":".join, (pairs(config.flat()[setting]) | dict.fromkeys(held, "fp32")).items())
        )
        for setting in ("layer_precisions", "layer_output_types")
    }
    pinned = tuple(dict.fromkeys((*config.pinned, *held)))
    return config.but(precision_constraints="obey", pinned=pinned, **settings)


def can_name(names: Collection[str]) -> bool:
    return not any(map(_UNSPEAKABLE.search, names))


def with_plain_names(graph: Graph, names: Collection[str]) -> tuple[Graph, list[str]]:
    """Renames those of these nodes that trtexec could not name."""
    if can_name(names):
        return graph, list(names)
    plain = {
        name: name if can_name([name]) else f"{_UNSPEAKABLE.sub('_', name)}#{graph.index[name]}"
        for name in names
        if name in graph.index
    }
    model = onnx.ModelProto.FromString(graph.model.SerializeToString())
    for node in model.graph.node:
        node.name = plain.get(node.name, node.name)
    return Graph(model, graph.weights_folder), list(plain.values())
