"""Makes a build's flags mean what they mean to the version at hand, and tells what may surprise."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from bisect_trt.core.experiment import BuildConfig, EngineInfo
from bisect_trt.core.options import FLAGS, Request, parse_size
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.problem import Problem
from bisect_trt.engines.worker.builder_settings import (
    SETTINGS,
    matches,
    pairs,
    pattern_for,
    sources_in,
)
from bisect_trt.errors import InputError
from bisect_trt.graph.index import all_nodes
from bisect_trt.graph.precision import pinned_nodes
from bisect_trt.graph.types import LOW_FLOATS
from bisect_trt.inputs.trtexec import parse_trtexec
from bisect_trt.inputs.trtexec_versions import (
    has_flag,
    has_patterns,
    has_tactic_source,
    pool_bytes,
)

_FIRST_WITH_BF16 = 80  # Compute capability.
_BY_LAYER = ("layer_precisions", "layer_output_types")


def as_this_version_reads(
    problem: Problem, request: Request, engine: EngineInfo, warn: Callable[[str], None]
) -> Problem:
    """`request` is as it was typed, with the line still apart from our own flags."""
    problem = replace(problem, config=_line(problem, request, engine, warn))
    if problem.config.also_bf16 and not engine.lowers_by_flag(problem.config):
        raise InputError(
            f"--fp16 and --bf16 leave the choice to a weakly typed builder, which {engine.title} "
            "is not here.",
            "Run once with each.",
        )
    problem = replace(problem, config=_constraints(problem, engine, warn))
    config = problem.config
    lacking = [name for name in config.flags() if not _can_honour(problem, engine, name)]
    spelt = [_spelt(name, config) for name in lacking]
    dropped = {FLAGS[name].setting: None for name in lacking if FLAGS[name].setting}
    config = config.unconstrained() if "precision_constraints" in lacking else config
    return replace(problem, config=config.but(**dropped), unhonoured=(*problem.unhonoured, *spelt))


def _line(
    problem: Problem, request: Request, engine: EngineInfo, warn: Callable[[str], None]
) -> BuildConfig:
    config, release = problem.config, engine.release
    command = parse_trtexec(request.trtexec, request.model)
    if command.switched_off:
        warn(f"In trtexec, --stronglyTyped switches off {listing(command.switched_off)}.")
    if release:
        for name, text in command.options.items():
            if FLAGS[name].size and name not in request.changes():
                if (size := pool_bytes(release, text)) != parse_size(text):
                    config = config.but(**{FLAGS[name].setting: size})
                    warn(
                        f"The trtexec of {engine.title} reads the size {text} as {size:,} bytes, "
                        f"and so did we. Write {parse_size(text) / (1 << 20):g}, with no unit."
                    )
    if not engine.kind.has_own_release:
        return config
    if absent := [f"--{name}" for name in command.given if not has_flag(release, name)]:
        warn(
            f"The trtexec of {engine.title} has no {listing(dict.fromkeys(absent))}, so your line "
            "is another version's. Name that version's interpreter with --python."
        )
    if not engine.lowers_by_flag(config):
        return config
    if (
        command.given
        and problem.graph.quantizers
        and not {"int8", "fp8", "int4", "best"} & {*command.given}
    ):
        warn("Your line has no --int8 or --fp8 for the model's Q/DQ nodes. Our build has it.")
    takes_bf16 = has_flag(release, "bf16") and engine.capability >= _FIRST_WITH_BF16
    return replace(config, also_bf16=True) if "best" in command.given and takes_bf16 else config


def _constraints(problem: Problem, engine: EngineInfo, warn: Callable[[str], None]) -> BuildConfig:
    """Less those that trtexec would not apply."""
    config, flat = problem.config, problem.config.flat()
    given = {name: pairs(flat[name]) for name in _BY_LAYER if flat[name]}
    if not given or config.strongly_typed or not flat["precision_constraints"]:
        why = "in a strongly typed build" if config.strongly_typed else ""
        for name in given:
            flag = _spelt(name, config).partition("=")[0]
            warn(f"{flag} has no effect {why or 'without --precisionConstraints=obey'}.")
        return config.unconstrained()

    names = [node.name for node in all_nodes(problem.graph.nodes)]
    allowed = {config.precision, "bf16"} if config.also_bf16 else {config.precision}
    for setting, types in given.items():
        if engine.kind.has_own_release and not has_patterns(engine.release):
            if whole := [p for p in types if "*" in p and p != "*" and p not in names]:
                warn(f"To the trtexec of {engine.title}, {listing(whole)} is a name, no pattern.")
                types = {pattern: kind for pattern, kind in types.items() if pattern not in whole}
                config = config.but(**{setting: ",".join(map(":".join, types.items())) or None})
        if idle := [p for p in types if not any(matches(p, name) for name in names)]:
            warn(f"No node is named {listing(idle)}, so that constraint may hold nothing.")
        patterns = [pattern for pattern in types if "*" in pattern]
        for name in (name for name in names if name not in types):
            if len({types[pattern] for pattern in patterns if matches(pattern, name)}) > 1:
                warn(f"Several patterns fit {name}. We took the longest, and trtexec takes any.")
                break
        for low in sorted({*"+".join(types.values()).split("+")} & {"fp16", "bf16"} - allowed):
            raise InputError(f"A layer is held to {low}, which the build lacks.", f"Add --{low}.")
    types = pairs(config.flat()["layer_precisions"])
    pinned = (name for name in names if types.get(pattern_for(types, name) or "") == "fp32")
    return replace(config, pinned=tuple(pinned))


def _can_honour(problem: Problem, engine: EngineInfo, name: str) -> bool:
    config, graph, flat = problem.config, problem.graph, problem.config.flat()
    if FLAGS[name].setting not in SETTINGS and name != "dynamic_plugins":
        return True
    if name in (*_BY_LAYER, "precision_constraints"):
        asked = {kind for each in _BY_LAYER for kind in pairs(flat[each]).values()}
        if engine.lowers_by_flag(config):  # INT8 and FP8 would need scales.
            return engine.kind.takes_settings and not re.search("int8|fp8|int4", " ".join(asked))
        # Converting the model leaves nodes out, and can do no more.
        pinned = map(graph.element_type, graph.written_by(pinned_nodes(graph, config)))
        return asked <= {"fp32", config.precision} and LOW_FLOATS.isdisjoint(pinned)
    if name == "tactic_sources":
        wanted = [source for source, on in sources_in(flat[name]).items() if on]
        if not all(has_tactic_source(engine.release, source) for source in wanted):
            return False
    return engine.kind.takes_settings


def _spelt(name: str, config: BuildConfig) -> str:
    value = config.flags()[name]
    if isinstance(value, tuple):
        value = ",".join(value)
    else:
        value = f"{value}B" if FLAGS[name].size else str(value)
    return FLAGS[name].trtexec.split()[0].format(value)
