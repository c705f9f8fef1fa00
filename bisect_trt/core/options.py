"""Everything that a user can ask of a run, one row a flag. Importing this loads nothing heavy."""

from __future__ import annotations

import argparse
import math
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NoReturn

from bisect_trt.engines.table import ENGINES
from bisect_trt.errors import InputError
from bisect_trt.thresholds import RANGE_MARGIN

NOT_SAVED = "(not saved)"
_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
# The help's headings, by the row that each begins with.
_HEADINGS = {
    "inputs": "inputs",
    "candidate": "engines",
    "trtexec": "your build (trtexec's spellings work too)",
    "float_model": "FP16, BF16 and quantised models",
    "atol": "what counts as right",
    "strategy": "the search",
    "max_builds": "time, memory and disk",
}


@dataclass(frozen=True)
class Flag:
    """How a field of the request is spelt, read and passed on."""

    usage: str  # Any other spellings of ours, and last the name of its value, if it has one.
    help: str
    read: Callable[[str], Any] = str
    choices: Sequence[Any] | None = None
    trtexec: str = ""  # `{}` stands for the value. The first of these spellings is the one written.
    polygraphy: str = ""
    setting: str = ""  # The name under which the adapters get it, if only they need it.
    size: bool = False  # The adapters and Polygraphy get bytes, and trtexec MiB.
    spends: bool = False  # It says how much to spend and where, which is no part of what was asked.
    runs_code: bool = False  # So it is never taken from a saved file, which may come from anyone.
    private: bool = False  # People keep keys in it, so saved files say only that it was given.
    compares: bool = False  # It is about values, so --build-only could not honour it.


def _row(default: Any, *flag: Any, **more: Any) -> Any:
    """A default of () makes a flag that can be repeated."""
    return field(default=default, metadata={"flag": Flag(*flag, **more)})


def _switch(*flag: Any, **more: Any) -> Any:
    return field(default=False, metadata={"flag": Flag(*flag, **more)})


def _shapes(bound: str, adjective: str) -> Any:
    usage = f"--{bound}Shapes --trt-{bound}-shapes SHAPES..."
    meaning = (
        f"the {adjective} shapes of the optimisation profile, as NAME:1x3x224x224. A name may hold "
        "a *. Repeat it for each further profile"
    )
    return _row((), usage, meaning, trtexec=f"--{bound}Shapes={{}}")


def at_least(lowest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= (value := type(lowest)(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return value

    return number


def list_of(entry: str, example: str) -> Callable[[str], str]:
    def entries(text: str) -> str:
        if not all(re.fullmatch(entry, item) for item in text.split(",")):
            raise argparse.ArgumentTypeError(f"must be a list like {example}")
        return text

    return entries


_COUNT, _SECONDS, _ERROR = at_least(1), at_least(0.001), at_least(0.0)
_TYPE = "(?:fp32|fp16|bf16|fp8|int4|int8|uint8|int32|int64|bool)"
_LAYERS = list_of(rf".+:{_TYPE}", "NAME:fp32,NAME:fp16")
_LAYER_OUTPUTS = list_of(rf".+:{_TYPE}(?:\+{_TYPE})*", "NAME:fp32,NAME:fp16+fp32")
_FORMATS = list_of(rf"(?:{_TYPE}:)?[\w+]+", "fp16:chw,fp32:chw")
_SOURCES = list_of(r"(?i)[+-](cublas(_?lt)?|cudnn|(edge_mask|jit)_convolutions)", "-CUDNN,+CUBLAS")


@dataclass(frozen=True)
class Request:
    """The fields are the flags of `bisect-trt run`."""

    # fmt: off
    model: Path
    inputs: Sequence[str] = _row((), "-i [NAME=]FILE",
        "the model's input: a .npy, .npz, .safetensors, .pb, .json or raw file, or a folder of "
        "samples. Repeat it for each input (default: random data, on which many faults hide)")
    expected: Sequence[str] = _row((), "[NAME=]FILE",
        "the outputs that your framework gave for that input, to check the ONNX export too")
    actual: Sequence[str] = _row((), "[NAME=]FILE",
        "the outputs that your application or trtexec gave, to tell rounding from a fault or a "
        "mistake in calling the engine", compares=True)
    good: Path | None = _row(None, "MODEL",
        "another export of the same network that works, to guide the search", Path)
    seed: int = _row(0, "SEED", "the seed of random input data (default: 0)", at_least(0))

    candidate: str | None = _row(None, "",
        "the engine to check. onnxruntime needs no GPU (default: the TensorRT that is installed)",
        str, (*ENGINES,))
    reference: str = _row("cpu", "",
        "where the reference runs, which is ONNX Runtime with its optimiser off (default: cpu)",
        str, ("cpu", "cuda"))
    python: Sequence[str] = _row((), "PATH",
        "the Python interpreter that has the engine to check. Repeat it to compare versions",
        runs_code=True)
    via: str = _row("", "COMMAND",
        "run the engine on another machine or in a container, through a command such as "
        '"ssh jetson"', runs_code=True, private=True)
    device: int | None = _row(None, "N",
        "the GPU for the engine, counted among those that are visible (default: 0)",
        at_least(0), trtexec="--device={}", spends=True)

    trtexec: str = _row("", "LINE",
        "your trtexec command line, in quotes. Its build flags, shapes and inputs are used",
        runs_code=True, private=True)
    fp16: bool = _switch("",
        "build an FP32 model in FP16: by the builder flag up to TensorRT 10, and otherwise by "
        "converting it. `fix` writes an FP16 model, with what needs it kept in FP32",
        trtexec="--fp16", polygraphy="--fp16")
    bf16: bool = _switch("",
        "build an FP32 model in BF16. `fix` then writes a BF16 model with what needs it kept in "
        "FP32", trtexec="--bf16", polygraphy="--bf16")
    no_tf32: bool = _switch("--noTF32", "forbid TF32, which TensorRT allows by default",
        trtexec="--noTF32")
    strongly_typed: bool = _switch("--stronglyTyped",
        "build every layer in the type that the model gives it",
        trtexec="--stronglyTyped", polygraphy="--strongly-typed")
    sparse_weights: bool = _switch("", "allow sparse tactics, as trtexec's --sparsity=enable does",
        setting="sparse_weights", trtexec="--sparsity=enable", polygraphy="--sparse-weights")
    optimization_level: int | None = _row(None, "--builderOptimizationLevel 0-5",
        "the builder's optimisation level", int, range(6), setting="optimization_level",
        trtexec="--builderOptimizationLevel={}", polygraphy="--builder-optimization-level {}")
    workspace: str | None = _row(None, "SIZE",
        "the limit of the builder's workspace, in MiB or with a unit, as 4G", size=True,
        trtexec="--memPoolSize=workspace:{} --workspace={}", polygraphy="--pool-limit workspace:{}",
        setting="workspace_bytes")
    tactic_shared_memory: str | None = _row(None, "SIZE",
        "the limit of a tactic's shared memory, in MiB or with a unit, as 48K",
        size=True, trtexec="--memPoolSize=tacticSharedMem:{}", setting="tactic_shared_bytes")
    tactic_sources: str | None = _row(None, "--tacticSources LIST",
        "tactic sources to remove or add, as --tactic-sources=-CUDNN,+CUBLAS", _SOURCES,
        trtexec="--tacticSources={}", setting="tactic_sources")
    max_aux_streams: int | None = _row(None, "--maxAuxStreams N",
        "the most auxiliary CUDA streams that the engine may use", at_least(0),
        trtexec="--maxAuxStreams={}", polygraphy="--max-aux-streams {}", setting="max_aux_streams")
    precision_constraints: str | None = _row(None, "--precisionConstraints",
        "whether the builder must obey --layer-precisions and --layer-output-types, or only prefer "
        "them. Without this flag they have no effect", str, ("obey", "prefer"),
        setting="precision_constraints", trtexec="--precisionConstraints={}")
    layer_precisions: str | None = _row(None, "--layerPrecisions LIST",
        "the types that layers compute in, as NAME:fp32,NAME:fp16. A name may hold one *",
        _LAYERS, trtexec="--layerPrecisions={}", setting="layer_precisions")
    layer_output_types: str | None = _row(None, "--layerOutputTypes LIST",
        "the types of layers' outputs, as NAME:fp32,NAME:fp16+fp32. A name may hold one *",
        _LAYER_OUTPUTS, trtexec="--layerOutputTypes={}", setting="layer_output_types")
    input_formats: str | None = _row(None, "--inputIOFormats LIST",
        "the type and layout of the engine's inputs, as fp16:chw: one for all, or one for each",
        _FORMATS, trtexec="--inputIOFormats={}")
    output_formats: str | None = _row(None, "--outputIOFormats LIST",
        "the type and layout of the engine's outputs, as fp16:chw: one for all, or one for each",
        _FORMATS, trtexec="--outputIOFormats={}")
    timing_cache: str | None = _row(None, "--timingCacheFile FILE",
        "the timing cache of your build. It is read, and never written",
        trtexec="--timingCacheFile={}", polygraphy="--load-timing-cache {}")
    plugins: Sequence[str] = _row((), "--staticPlugins LIBRARY",
        "a plugin library to load. Repeat it for several",
        trtexec="--staticPlugins={} --plugins={}", polygraphy="--plugins {}", runs_code=True)
    dynamic_plugins: Sequence[str] = _row((), "--dynamicPlugins LIBRARY",
        "a plugin library to load through TensorRT's plugin registry. Repeat it for several",
        trtexec="--dynamicPlugins={}", runs_code=True)
    definitions: Sequence[str] = _row((), "FILE",
        "ONNX functions that say what your plugins compute, so that they can be judged and "
        "replaced. Repeat it for several files")
    provider_option: Sequence[str] = _row((), "KEY=VALUE",
        "an option of ONNX Runtime's TensorRT provider, for the candidate onnxruntime-tensorrt",
        runs_code=True)
    engine: str | None = _row(None, "--loadEngine FILE",
        "an engine file that you built from the model. It is checked too, beside a fresh build",
        trtexec="--loadEngine={}", runs_code=True, compares=True)
    min_shapes: Sequence[str] = _shapes("min", "smallest")
    opt_shapes: Sequence[str] = _shapes("opt", "optimal")
    max_shapes: Sequence[str] = _shapes("max", "largest")
    shapes: Sequence[str] = _row((), "SHAPES",
        "the shapes of random inputs and of raw input files, as NAME:1x3x224x224",
        trtexec="--shapes={}")
    use_profile: int | None = _row(None, "--useProfile N",
        "the optimisation profile to run your input under, counted from 0",
        at_least(0), trtexec="--useProfile={}")

    float_model: Path | None = _row(None, "FILE",
        "the FP32 model that this one was converted or quantised from, to measure what that cost",
        Path, compares=True)
    max_error: float | None = _row(None, "X",
        "the largest relative error that FP16, BF16 or quantisation may cause over all samples, "
        "as 0.01 for 1%%", _ERROR, compares=True)
    margin: float | None = _row(None, "X",
        "a tensor is safe in FP16 only if its values could grow X times without overflow "
        f"(default: {RANGE_MARGIN:g})", at_least(1.0))
    calib: Path | None = _row(None, "FILE",
        "TensorRT's INT8 calibration cache, from which an implicit INT8 build is simulated",
        Path, trtexec="--calib={}", compares=True)

    atol: float | None = _row(None, "ATOL",
        "judge the outputs by this absolute tolerance (default: by what rounding can explain)",
        _ERROR, compares=True)
    rtol: float | None = _row(None, "RTOL",
        "judge the outputs by this relative tolerance (default: by what rounding can explain)",
        _ERROR, compares=True)
    judge: str = _row("", "MODULE:FUNCTION",
        "judge each output by your own function(name, expected, actual), which returns True if it "
        "is good enough", runs_code=True, compares=True)
    build_only: bool = _switch("",
        "check only that the model builds, and compare no values. TensorRT-RTX needs no GPU for it")
    strategy: str = _row("auto", "",
        "how the faulty node is searched for. With binary it bisects, and adds only a few "
        "outputs to each build (default: auto)", str, ("auto", "binary"))
    max_marks: int = _row(256, "N",
        "the most inner tensors to make outputs of in one build (default: 256)", _COUNT)
    rebuilds: int | None = _row(None, "N",
        "build the model N more times, to catch a fault that only some builds have", at_least(0),
        compares=True)
    max_builds: int | None = _row(None, "N",
        "stop after N builds, and report the nodes that are still suspected", _COUNT, spends=True)
    time_limit: float | None = _row(None, "SECONDS",
        "stop after this time, and report the nodes that are still suspected", _SECONDS,
        spends=True)
    build_timeout: float | None = _row(None, "SECONDS",
        "how long the engine may take to parse, build, start or run a model, each time (default: "
        "1800 for the whole model, and down to 120 for a small part)", _SECONDS, spends=True)
    max_memory: str | None = _row(None, "SIZE",
        "the most host memory to use, as 8G (default: what is free)", spends=True)
    workers: int | None = _row(None, "N",
        "how many builds may run at once (default: up to 4 on TensorRT-RTX, and else 1)", _COUNT,
        spends=True)
    journal: Path | None = _row(None, "DIR",
        "the folder that keeps builds and their results for later runs to reuse (default: "
        "~/.cache/bisect-trt/journal)", Path, spends=True)
    journal_size: str | None = _row(None, "SIZE",
        "the most disk space for the builds that are kept for later runs (default: 4G)",
        spends=True)
    no_journal: bool = _switch("", "reuse no build from an earlier run, and keep none", spends=True)
    # fmt: on

    def changes(self, *, saved: bool = False) -> dict[str, Any]:
        """The fields that are not at their default. `saved`: only those that findings keep."""
        kept = (name for name, flag in FLAGS.items() if not (saved and flag.spends))
        return {n: getattr(self, n) for n in kept if getattr(self, n) not in (DEFAULTS[n], [])}

    def flags(self, *, saved: bool = False) -> tuple[str, ...]:
        """As they would be typed after the model."""
        words = tuple(
            flag_of(name) if item is True else f"{flag_of(name)}={item}"
            for name, value in self.changes(saved=saved).items()
            for item in (value if isinstance(value, list | tuple) else [value])
        )
        return without_secrets(words) if saved else words

    def about_values(self) -> list[str]:
        """The fields that are set, and that only a run can honour."""
        return [name for name in self.changes() if FLAGS[name].compares]

    def settings(self) -> tuple[tuple[str, Any], ...]:
        given = ((FLAGS[name], value) for name, value in self.changes().items() if value != "")
        return tuple((f.setting, parse_size(v) if f.size else v) for f, v in given if f.setting)


FLAGS: dict[str, Flag] = {row.name: row.metadata["flag"] for row in fields(Request)[1:]}
DEFAULTS = {row.name: row.default for row in fields(Request)[1:]}


def flag_of(name: str) -> str:
    return "--input" if name == "inputs" else "--" + name.replace("_", "-")


def without_secrets(words: Sequence[str]) -> tuple[str, ...]:
    """Flags as they may be saved. Each private one is written as --flag=VALUE."""
    private = {flag_of(name) for name, flag in FLAGS.items() if flag.private}
    names = (word.partition("=")[0] for word in words)
    return tuple(
        f"{name}={NOT_SAVED}" if name in private else word
        for name, word in zip(names, words, strict=True)
    )


def with_values_joined(words: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Writes each of these flags and the word after it as one word, with an equals sign."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in flags:
            word = f"{joined.pop()}={word}"
        joined.append(word)
    return joined


def split_words(text: str) -> list[str]:
    """As a POSIX shell splits them, except that on Windows a backslash belongs to a path."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape = ""
    return list(lexer)


def check_build_only(request: Request, also_given: Sequence[str] = ()) -> None:
    """A check that was asked for is never dropped in silence."""
    about_values = [*request.about_values(), *also_given]
    if request.build_only and about_values:
        flag = flag_of(about_values[0])
        raise InputError(
            f"{flag} is about the model's results, and --build-only runs nothing.",
            "Leave out one of the two.",
        )


def add_problem_flags(
    parser: argparse.ArgumentParser, model: str = "the ONNX file", unlisted: Sequence[str] = ()
) -> None:
    """The `unlisted` fields are left out of the help, but parsed, so that a refusal can say why."""
    parser.add_argument("model", type=Path, metavar="MODEL", help=model)
    for name, flag in FLAGS.items():
        if name in _HEADINGS:
            group = parser.add_argument_group(_HEADINGS[name])
        spellings = [word for word in flag.usage.split() if word.startswith("-")]
        meaning = argparse.SUPPRESS if name in unlisted else flag.help
        group.add_argument(flag_of(name), *spellings, dest=name, help=meaning, **_how_parsed(name))


def _how_parsed(name: str) -> dict[str, Any]:
    flag, default = FLAGS[name], DEFAULTS[name]
    if default is False:
        return {"action": "store_true"}
    how: dict[str, Any] = {"type": flag.read, "choices": flag.choices, "default": default}
    if value_names := [word for word in flag.usage.split() if not word.startswith("-")]:
        how["metavar"] = value_names[0].rstrip(".")
    if flag.usage.endswith("..."):
        how.update(default=[], action="extend", nargs="+")
    elif default == ():
        how.update(default=[], action="append")
    return how


def parse_flags(model: Path, flags: Sequence[str], whose: str) -> Request:
    """For flags that come from a file, where a mistake must not end the process."""

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(f"{whose} are not valid: {message}.", "See `bisect-trt run --help`.")

    parser = Parser(add_help=False, allow_abbrev=False)
    add_problem_flags(parser)
    return replace(request_from(parser.parse_args(["model", *flags])), model=model)


def request_from(arguments: argparse.Namespace) -> Request:
    return Request(arguments.model, **{name: getattr(arguments, name) for name in FLAGS})


def parse_size(text: str) -> int:
    """Bytes. A bare number is MiB, as in trtexec."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([bkmg])(?:i?b)?)?", text.strip().lower())
    if found is None:
        raise InputError(f"Cannot read the size '{text}'.", "Write it as 4096, 4096M or 4G.")
    return int(float(found[1]) * _UNITS[found[2] or "m"])
