"""Turns a request's files and flags into a problem, or into one clear error."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import onnx

from bisect_trt.core.experiment import BuildConfig, EngineInfo, Profile, Shape
from bisect_trt.core.options import Request, check_build_only, flag_of
from bisect_trt.definitions import OURS
from bisect_trt.definitions.functions import standing_for_plugins
from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.whole_model import shapes_of, size_of, with_values
from bisect_trt.engines.custom import Candidate
from bisect_trt.engines.table import ENGINES
from bisect_trt.engines.worker.provider_options import as_flags
from bisect_trt.engines.worker.spill import Room
from bisect_trt.errors import InputError
from bisect_trt.graph.index import Graph
from bisect_trt.graph.interface_types import changed_types, retype_interface
from bisect_trt.graph.load import check_inner_tensors, prepare, read_model
from bisect_trt.inputs.bind import Interface, Sample, bind, load_actual, load_expected, load_samples
from bisect_trt.inputs.conform import Hint, show_shape
from bisect_trt.inputs.files import Stored
from bisect_trt.inputs.generate import random_feeds
from bisect_trt.inputs.interface import (
    apply_profiles,
    check_profiles,
    covering_profile,
    interface_of,
)
from bisect_trt.inputs.judge import load_judge
from bisect_trt.inputs.shapes import ShapeFlags, parse_shapes, read_profiles
from bisect_trt.inputs.trtexec import TrtexecCommand, parse_trtexec, refuse
from bisect_trt.numerics.compare import Judge, Tolerance
from bisect_trt.session.accuracy import read_accuracy
from bisect_trt.session.conversion import in_16_bits, read_conversion
from bisect_trt.session.definitions import check_definitions, definitions_in_use, read_definitions
from bisect_trt.session.start import budget_of

_SAMPLES_FILE_BYTES = 1 << 29  # Each scratch file stays open, so there must be few.


@dataclasses.dataclass(frozen=True, eq=False)
class Given:
    """What a caller in Python hands over that no flag can name."""

    samples: Sequence[Sequence[Stored]] = ()
    expected: Sequence[Stored] = ()
    judge: Judge | None = None
    candidate: Candidate | None = None
    actual: Sequence[Stored] = ()


NOTHING_GIVEN = Given()


def read_problem(
    request: Request, scratch: Path, notes: list[str], given: Given = NOTHING_GIVEN
) -> Problem:
    command = parse_trtexec(request.trtexec, request.model)
    request = _with_trtexec(request, command, notes)
    check_build_only(request, [n for n in ("actual", "judge") if getattr(given, n)])
    if request.candidate and ENGINES[request.candidate].is_provider:
        request = dataclasses.replace(request, **as_flags(request.provider_option))
    config = _config(request)
    graph, profiles, types, formats = _load(request.model, request, scratch, notes)
    notes += definitions_in_use(graph, request.definitions)
    config = dataclasses.replace(config, interface_types=tuple(types.items()))
    if command.needs_quantizers and not graph.quantizers and not request.calib:
        raise refuse(command.needs_quantizers)
    good = None
    if request.good is not None:
        good = _load(request.good, request, scratch, [])[0]
        taken = [[v.type.tensor_type.elem_type for v in g.inputs.values()] for g in (graph, good)]
        if taken[0] != taken[1]:
            other = "The --good model does not take the same inputs as the model."
            raise InputError(other, "Give another export of the same network.")

    interface = interface_of(graph)
    check_profiles(interface, profiles)
    if (used := request.use_profile or 0) >= max(len(profiles), 1):
        raise InputError(f"There is no profile {used} to use.", "Profiles are numbered from 0.")
    names = [slot.name for slot in interface.inputs]
    shapes = parse_shapes(",".join(request.shapes), names)[0] if request.shapes else {}
    samples = _samples(request, given, interface, profiles[used:], shapes, notes)
    has_ranges = not samples[0].random and bool(config.precision or in_16_bits(graph))
    if not request.build_only or has_ranges or any(sample.expected for sample in samples):
        largest = max(samples, key=lambda sample: size_of(sample.feeds))
        check_inner_tensors(graph, shapes_of(largest.feeds))
    covering = () if profiles else covering_profile(samples)
    judge = given.judge or (load_judge(request.judge) if request.judge else None)
    if judge is None and (request.atol is not None or request.rtol is not None):
        judge = Tolerance(request.atol or 0.0, request.rtol or 0.0)
    engine_file = _existing(request.engine, "engine")
    original = _load(request.float_model, request, scratch, [])[0] if request.float_model else None
    conversion = read_conversion(request, graph, original, samples, judge)
    accuracy = None
    if not conversion.is_graded:
        accuracy = read_accuracy(request, graph, original, samples, judge)
    return Problem(
        graph,
        samples,
        config,
        profiles or covering,
        good,
        judge,
        engine_file,
        (*command.unhonoured, *formats),
        used_profile=used,
        covering=bool(covering),
        shapes=shapes,
        actual=load_actual(request.actual, interface, given.actual, notes),
        accuracy=accuracy,
        conversion=conversion,
        build_only=request.build_only,
    )


def for_engine(problem: Problem, engine: EngineInfo, notes: list[str], record: Record) -> Problem:
    """Adds the flags that this candidate has no counterpart for."""
    config, kind = problem.config, engine.kind
    if problem.engine_file and not engine.saves_plans:
        raise InputError(
            "--engine needs TensorRT itself as the candidate.", "Leave out --candidate."
        )
    if config.provider_options and not kind.is_provider:
        raise InputError("--provider-option needs --candidate onnxruntime-tensorrt.", "Add that.")
    if problem.build_only and kind.is_provider:
        raise InputError(
            "--build-only cannot check ONNX Runtime's TensorRT provider, which may build only at "
            "the first run, and leaves what it cannot take to another provider.",
            "Make TensorRT itself the candidate, or leave out --build-only.",
        )
    lacking = [flag_of(name) for name in config.flags() if name in engine.lacks]
    if lacking and not kind.is_provider:
        hint = "Leave that flag out, or name a later version with --python."
        raise InputError(
            f"{engine.name} {engine.version} has no counterpart for {lacking[0]}.", hint
        )
    if kind.is_provider and len(problem.profiles) > 1:
        lacking.append("every profile but the first")
    if unhonoured := (*problem.unhonoured, *lacking):
        record.warn(f"Could not honour {listing(unhonoured, 12)}.")
    if config.precision:
        by_flag = engine.lowers_by_flag(config)
        how = "set the builder flag" if by_flag else "converted all but the inputs and outputs"
        flags = f"--{config.precision}"
        if config.also_bf16:
            flags += " and --bf16"
        against = "" if problem.build_only else " The reference runs the FP32 original."
        notes.append(f"{flags} {how}.{against}")
    return dataclasses.replace(problem, unhonoured=unhonoured)


def _with_trtexec(request: Request, command: TrtexecCommand, notes: list[str]) -> Request:
    """Our own flags win over the pasted line."""
    if not request.trtexec.strip():
        return request
    own = request.changes()
    taken = {name: value for name, value in command.options.items() if name not in own}
    settings = " ".join(map(str, command.taken)) or "no build setting"
    note = f"Taken from your trtexec line: {settings}."
    if replaced := [n for n, value in command.options.items() if own.get(n, value) != value]:
        note += f" The line gives way to your own {listing(map(flag_of, replaced))}."
    if "timing_cache" in taken and not Path(taken["timing_cache"]).is_file():
        del taken["timing_cache"]
        note += " Its timing cache does not exist, so the build starts a new one."
    notes.append(note)
    return dataclasses.replace(request, **taken)


def _config(request: Request) -> BuildConfig:
    plugins = (*request.plugins, *request.dynamic_plugins)
    options = [text.partition("=") for text in request.provider_option]
    if not all(key and equals for key, equals, _ in options):
        raise InputError("A --provider-option has no value.", "Write it as KEY=VALUE.")
    return BuildConfig(
        precision="fp16" if request.fp16 else "bf16" if request.bf16 else "",
        tf32=not request.no_tf32,
        strongly_typed=request.strongly_typed,
        settings=request.settings(),
        timing_cache=_existing(request.timing_cache, "timing cache"),
        plugins=tuple(_existing(path, "plugin library") for path in plugins),
        dynamic_plugins=len(request.dynamic_plugins),
        also_bf16=request.fp16 and request.bf16,
        provider_options=tuple((key, value) for key, _, value in options),
    )


def _existing(path: str | None, what: str) -> str:
    if path and not Path(path).is_file():
        raise InputError(f"The {what} {path} does not exist.", "Check the path.")
    return str(Path(path).resolve()) if path else ""


def _load(
    path: Path, request: Request, scratch: Path, notes: list[str]
) -> tuple[Graph, tuple[Profile, ...], dict[str, str], list[str]]:
    """Also gives the inputs and outputs that get another type, and the formats that we lack."""
    model = read_model(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [value.name for value in model.graph.input if value.name not in weights]
    flags = ShapeFlags(request.min_shapes, request.opt_shapes, request.max_shapes)
    declared = [value.SerializeToString() for value in model.graph.input]
    profiles = apply_profiles(model, read_profiles(flags, names), notes)
    freed = declared != [value.SerializeToString() for value in model.graph.input]
    types, lacking = _interface_types(model, request)
    retype_interface(model, types)
    if types:
        notes.append(f"The I/O formats give {listing(types)} another type.")
    beside = read_definitions(request.definitions)
    libraries = (*request.plugins, *request.dynamic_plugins)
    plugins = standing_for_plugins(model, {*OURS, *(f.name for f in beside)}, libraries)
    graph = prepare(
        model,
        path,
        scratch,
        own_weights=request.fp16 or request.bf16,
        edited=freed,
        plugins=plugins,
        definitions=beside,
    )
    check_definitions(graph)
    return graph, profiles, types, lacking


def _interface_types(model: onnx.ModelProto, request: Request) -> tuple[dict[str, str], list[str]]:
    types, lacking = {}, []
    for end, formats in (("input", request.input_formats), ("output", request.output_formats)):
        try:
            changed = changed_types(model, formats, inputs=end == "input") if formats else {}
        except ValueError:
            problem = f"The number of {end} formats in {formats} is not that of the model's {end}s."
            raise InputError(problem, "Give one for all, or one for each.") from None
        if changed is None:
            lacking.append(f"--{end}IOFormats={formats}")
        else:
            types.update(changed)
    return types, lacking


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
    hints = {name: Hint(shape, binding=name in asked) for name, shape in shapes.items()}
    if given.samples:
        samples = [bind(list(stored), interface, hints, notes) for stored in given.samples]
    elif request.inputs:
        room = Room(budget_of(request).memory.samples, _SAMPLES_FILE_BYTES)
        samples = load_samples(request.inputs, interface, hints, notes, room.hold)
    else:
        feeds = random_feeds(interface.inputs, shapes, request.seed)
        feeds = dict(with_values(feeds, profiles[0] if profiles else {}, 1))
        samples = [Sample(f"random data, seed {request.seed}", feeds, random=bool(feeds))]
    if len(samples) > 1 or samples[0].random:
        for name in ("expected", "actual"):
            if getattr(request, name) or getattr(given, name):
                raise InputError(f"--{name} needs exactly one sample.", "Give it with --input.")
    if request.expected or given.expected:
        expected, inner = load_expected(request.expected, interface, given.expected, notes)
        expected, inner = {**samples[0].expected, **expected}, {**samples[0].inner, **inner}
        samples = [dataclasses.replace(samples[0], expected=expected, inner=inner)]
    return samples
