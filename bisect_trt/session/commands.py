"""Writes a build's flags for trtexec and Polygraphy, as the version at hand takes them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import onnx

from bisect_trt.core.experiment import BuildConfig, EngineInfo
from bisect_trt.core.options import FLAGS
from bisect_trt.engines.worker.builder_settings import sources_in
from bisect_trt.graph.index import Graph
from bisect_trt.graph.interface_types import type_name
from bisect_trt.inputs.trtexec_versions import has_flag, has_tactic_source

_POOLS = "--memPoolSize="


def trtexec_flags(config: BuildConfig, engine: EngineInfo, graph: Graph) -> list[str]:
    words, pools = [], []
    for name, item in _flags(config, engine):
        flag = FLAGS[name]
        spelling = flag.trtexec.split()[0]
        if name == "plugins" and engine.release and not has_flag(engine.release, "staticPlugins"):
            spelling = flag.trtexec.split()[1]
        if flag.size:  # A bare number of MiB is the one form that every version reads alike.
            mebibytes = f"{item / (1 << 20):.20f}".rstrip("0").rstrip(".")
            pools.append(spelling.format(mebibytes).removeprefix(_POOLS))
        else:
            words.append(spelling.format(item))
    if pools:
        words.append(_POOLS + ",".join(pools))
    return words + _quantised(config, engine, graph)


def polygraphy_flags(config: BuildConfig, engine: EngineInfo, graph: Graph) -> list[str] | None:
    """None if Polygraphy cannot be told the same."""
    words = ["--tf32"] if config.tf32 else []
    for name, item in _flags(replace(config, tf32=True), engine):
        if not FLAGS[name].polygraphy:
            return None
        words += [word.format(item) for word in FLAGS[name].polygraphy.split()]
    return words + _quantised(config, engine, graph)


def format_flags(config: BuildConfig, graph: Graph) -> list[str]:
    """For the user's own file. Any model that we write has these types in it."""
    return [
        f"--{end}IOFormats=" + ",".join(f"{type_name(graph.element_type(n))}:chw" for n in names)
        for end, names in (("input", graph.inputs), ("output", graph.outputs))
        if not dict(config.interface_types).keys().isdisjoint(names)
    ]


def _flags(config: BuildConfig, engine: EngineInfo) -> Iterator[tuple[str, Any]]:
    """A strongly typed build is given a model that is converted already."""
    if not engine.lowers_by_flag(config):
        config = config.converted(engine)
    if engine.release and (sources := sources_in(config.flat()["tactic_sources"])):
        kept = (name for name in sources if has_tactic_source(engine.release, name))
        signed = (f"+{name}" if sources[name] else f"-{name}" for name in kept)
        config = config.but(tactic_sources=",".join(signed) or None)
    for name, value in config.flags().items():
        yield from ((name, item) for item in (value if isinstance(value, tuple) else [value]))


def _quantised(config: BuildConfig, engine: EngineInfo, graph: Graph) -> list[str]:
    """A weakly typed builder wants the flag of the type that Q/DQ nodes use. trtexec takes one."""
    if not graph.quantizers or not engine.lowers_by_flag(config):
        return []
    tensors = (*graph.read_by(graph.quantizers), *graph.written_by(graph.quantizers))
    types = set(map(graph.element_type, tensors))
    return ["--fp8" if onnx.TensorProto.FLOAT8E4M3FN in types else "--int8"]
