"""Turns a request's files and flags into a problem, or into one clear error."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from bisect_trt.diagnose.locate.good_model import check_same_inputs
from bisect_trt.diagnose.problem import NOTHING_GIVEN, Given, Problem
from bisect_trt.diagnose.reproduce.interface import (
    apply_profiles,
    check_profiles,
    covering_profile,
    interface_of,
)
from bisect_trt.diagnose.reproduce.whole_model import with_values
from bisect_trt.errors import InputError
from bisect_trt.experiment import BuildConfig, Profile, Shape
from bisect_trt.graph.index import Graph
from bisect_trt.graph.load import prepare, read_model
from bisect_trt.inputs.bind import Interface, Sample, bind, load_expected, load_samples
from bisect_trt.inputs.conform import show_shape
from bisect_trt.inputs.generate import random_feeds
from bisect_trt.inputs.shapes import ShapeFlags, parse_shapes, read_profiles
from bisect_trt.inputs.trtexec import TrtexecCommand, parse_size, parse_trtexec, refuse
from bisect_trt.numerics.compare import Tolerance
from bisect_trt.request import Request


def read_problem(
    request: Request, scratch: Path, notes: list[str], given: Given = NOTHING_GIVEN
) -> Problem:
    command = parse_trtexec(request.trtexec)
    request = _with_trtexec(request, command)
    config = _config(request)
    graph, profiles = _load(request.model, request, scratch, notes)
    if command.needs_quantizers and not graph.quantizers:
        raise refuse("int8")
    good = None
    if request.good is not None:
        good = _load(request.good, request, scratch, [])[0]
        check_same_inputs(graph, good)

    interface = interface_of(graph)
    check_profiles(interface, profiles)
    names = [slot.name for slot in interface.inputs]
    shapes = parse_shapes(",".join(request.shapes), names)[0] if request.shapes else {}
    samples = _samples(request, given, interface, profiles, shapes, notes)
    covering = () if profiles else covering_profile(samples)
    judge = given.judge
    if judge is None and (request.atol is not None or request.rtol is not None):
        judge = Tolerance(request.atol or 0.0, request.rtol or 0.0)
    engine_file = _existing(request.engine, "engine") if request.engine else ""
    return Problem(
        graph,
        samples,
        config,
        profiles or covering,
        good,
        judge,
        engine_file,
        tuple(command.unhonoured),
        covering=bool(covering),
        shapes=shapes,
    )


def _with_trtexec(request: Request, command: TrtexecCommand) -> Request:
    """Our own flags win over the pasted line."""
    taken = {n: value for n, value in command.options.items() if n not in request.changes()}
    if "timing_cache" in taken and not Path(taken["timing_cache"]).is_file():
        del taken["timing_cache"]  # trtexec would start a new one.
    return dataclasses.replace(request, **taken)


def _config(request: Request) -> BuildConfig:
    if request.fp16 and request.bf16:
        raise InputError("--fp16 and --bf16 cannot be checked together.", "Run once with each.")
    options = [text.partition("=") for text in request.provider_option]
    if not all(key and equals for key, equals, _ in options):
        raise InputError("A --provider-option has no value.", "Write it as KEY=VALUE.")
    return BuildConfig(
        precision="fp16" if request.fp16 else "bf16" if request.bf16 else "",
        tf32=not request.no_tf32,
        strongly_typed=request.strongly_typed,
        optimization_level=request.optimization_level,
        workspace_bytes=parse_size(request.workspace) if request.workspace else None,
        sparse_weights=request.sparse_weights,
        timing_cache=_existing(request.timing_cache, "timing cache")
        if request.timing_cache
        else "",
        plugins=tuple(_existing(path, "plugin library") for path in request.plugins),
        provider_options=tuple((key, value) for key, _, value in options),
    )


def _existing(path: str, what: str) -> str:
    if not Path(path).is_file():
        raise InputError(f"The {what} {path} does not exist.", "Check the path.")
    return str(Path(path).resolve())


def _load(
    path: Path, request: Request, scratch: Path, notes: list[str]
) -> tuple[Graph, tuple[Profile, ...]]:
    model = read_model(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [value.name for value in model.graph.input if value.name not in weights]
    flags = ShapeFlags(request.min_shapes, request.opt_shapes, request.max_shapes)
    declared = [value.SerializeToString() for value in model.graph.input]
    profiles = apply_profiles(model, read_profiles(flags, names), notes)
    freed = declared != [value.SerializeToString() for value in model.graph.input]
    return prepare(model, path, scratch, request.fp16 or request.bf16, edited=freed), profiles


def _samples(
    request: Request,
    given: Given,
    interface: Interface,
    profiles: tuple[Profile, ...],
    asked: dict[str, Shape],
    notes: list[str],
) -> list[Sample]:
    slots = {slot.name: slot for slot in interface.inputs}
    shapes = {n: span.shapes[1] for n, span in (profiles[0] if profiles else {}).items()} | asked
    for name, shape in shapes.items():
        if not slots[name].accepts(shape):
            raise InputError(
                f"The input '{name}' is {show_shape(slots[name].dims)}, not {show_shape(shape)}.",
                "To free a fixed dimension, give --min-shapes and --max-shapes.",
            )
    if given.samples:
        samples = [bind(list(stored), interface, shapes, notes) for stored in given.samples]
    elif request.inputs:
        samples = load_samples(request.inputs, interface, shapes, notes)
    else:
        feeds = random_feeds(interface.inputs, shapes, request.seed)
        feeds = dict(with_values(feeds, profiles[0] if profiles else {}, 1))
        samples = [Sample(f"random data, seed {request.seed}", feeds, random=bool(feeds))]
    if request.expected or given.expected:
        if len(samples) > 1 or samples[0].random:
            raise InputError("--expected needs exactly one sample.", "Give it with --input.")
        expected = load_expected(request.expected, interface, given.expected)
        samples = [dataclasses.replace(samples[0], expected=expected)]
    return samples
