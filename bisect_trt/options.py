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
_HEADINGS = {"inputs": "inputs", "candidate": "engines", "atol": "search"}
_HEADINGS["float_model"] = "FP16, BF16 and quantised models"
_HEADINGS["trtexec"] = "your build (trtexec's spellings work too)"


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
    """A default of False makes a switch, and one of () a flag that can be repeated."""
    return field(default=default, metadata={"flag": Flag(*flag, **more)})


def _shapes(bound: str) -> Any:
    usage = f"--{bound}Shapes --trt-{bound}-shapes SHAPES..."
    form = "NAME:1x3x224x224, with one * in a name; once a profile"
    return _row((), usage, form, trtexec=f"--{bound}Shapes={{}}")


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
        "a tensor file or a folder of samples; repeatable (default: seeded random data)")
    expected: Sequence[str] = _row((), "[NAME=]FILE", "the outputs that your framework gave")
    actual: Sequence[str] = _row((), "[NAME=]FILE", "those that your application or trtexec gave",
        compares=True)
    good: Path | None = _row(None, "MODEL", "another export of the network that works", Path)
    seed: int = _row(0, "SEED", "for random data", at_least(0))

    candidate: str | None = _row(None, "", "default: the TensorRT installed", str, (*ENGINES,))
    reference: str = _row("cpu", "", "ONNX Runtime's provider", str, ("cpu", "cuda"))
    python: Sequence[str] = _row((), "PATH",
        "the interpreter that has the candidate; repeat it to compare versions", runs_code=True)
    via: str = _row("", "COMMAND", 'reaches the candidate, as "ssh jetson"', runs_code=True,
        private=True)
    device: int | None = _row(None, "N", "the candidate's GPU, of those that are visible (0)",
        at_least(0), trtexec="--device={}", spends=True)

    trtexec: str = _row("", "LINE", "your trtexec command line, in quotes", runs_code=True,
        private=True)
    fp16: bool = _row(False, "", "build in FP16", trtexec="--fp16", polygraphy="--fp16")
    bf16: bool = _row(False, "", "build in BF16", trtexec="--bf16", polygraphy="--bf16")
    no_tf32: bool = _row(False, "--noTF32", "forbid TF32", trtexec="--noTF32")
    strongly_typed: bool = _row(False, "--stronglyTyped", "obey the model's types",
        trtexec="--stronglyTyped", polygraphy="--strongly-typed")
    sparse_weights: bool = _row(False, "", "as --sparsity=enable", setting="sparse_weights",
        trtexec="--sparsity=enable", polygraphy="--sparse-weights")
    optimization_level: int | None = _row(None, "--builderOptimizationLevel 0-5",
        "the builder's level", int, range(6), setting="optimization_level",
        trtexec="--builderOptimizationLevel={}", polygraphy="--builder-optimization-level {}")
    workspace: str | None = _row(None, "SIZE", "the workspace limit: MiB, or 4G", size=True,
        trtexec="--memPoolSize=workspace:{} --workspace={}", polygraphy="--pool-limit workspace:{}",
        setting="workspace_bytes")
    tactic_shared_memory: str | None = _row(None, "SIZE", "the limit of a tactic's shared memory",
        size=True, trtexec="--memPoolSize=tacticSharedMem:{}", setting="tactic_shared_bytes")
    tactic_sources: str | None = _row(None, "--tacticSources LIST", "as =-CUDNN,+CUBLAS", _SOURCES,
        trtexec="--tacticSources={}", setting="tactic_sources")
    max_aux_streams: int | None = _row(None, "--maxAuxStreams N", "auxiliary streams", at_least(0),
        trtexec="--maxAuxStreams={}", polygraphy="--max-aux-streams {}", setting="max_aux_streams")
    precision_constraints: str | None = _row(None, "--precisionConstraints",
        "makes the next two count", str, ("obey", "prefer"), setting="precision_constraints",
        trtexec="--precisionConstraints={}")
    layer_precisions: str | None = _row(None, "--layerPrecisions LIST", "NAME:fp32, with one *",
        _LAYERS, trtexec="--layerPrecisions={}", setting="layer_precisions")
    layer_output_types: str | None = _row(None, "--layerOutputTypes LIST", "likewise",
        _LAYER_OUTPUTS, trtexec="--layerOutputTypes={}", setting="layer_output_types")
    input_formats: str | None = _row(None, "--inputIOFormats LIST",
        "fp16:chw, for all inputs or for each", _FORMATS, trtexec="--inputIOFormats={}")
    output_formats: str | None = _row(None, "--outputIOFormats LIST", "likewise", _FORMATS,
        trtexec="--outputIOFormats={}")
    timing_cache: str | None = _row(None, "--timingCacheFile FILE", "read, and never written",
        trtexec="--timingCacheFile={}", polygraphy="--load-timing-cache {}")
    plugins: Sequence[str] = _row((), "--staticPlugins LIBRARY", "a plugin library; repeatable",
        trtexec="--staticPlugins={} --plugins={}", polygraphy="--plugins {}", runs_code=True)
    dynamic_plugins: Sequence[str] = _row((), "--dynamicPlugins LIBRARY",
        "one that the plugin registry loads", trtexec="--dynamicPlugins={}", runs_code=True)
    provider_option: Sequence[str] = _row((), "KEY=VALUE", "for ONNX Runtime's TensorRT provider",
        runs_code=True)
    engine: str | None = _row(None, "--loadEngine FILE", "check this engine against our rebuild",
        trtexec="--loadEngine={}", runs_code=True, compares=True)
    min_shapes: Sequence[str] = _shapes("min")
    opt_shapes: Sequence[str] = _shapes("opt")
    max_shapes: Sequence[str] = _shapes("max")
    shapes: Sequence[str] = _row((), "SHAPES", "of random and raw inputs", trtexec="--shapes={}")
    use_profile: int | None = _row(None, "--useProfile N", "the profile to run a sample under",
        at_least(0), trtexec="--useProfile={}")

    float_model: Path | None = _row(None, "FILE", "the model before conversion or quantisation",
        Path, compares=True)
    max_error: float | None = _row(None, "X",
        "the relative error that those may cost, over all samples", _ERROR, compares=True)
    margin: float | None = _row(None, "X",
        f"FP16 values need room to grow this many times ({RANGE_MARGIN:g})", at_least(1.0))
    calib: Path | None = _row(None, "FILE", "simulate implicit INT8 from this calibration cache",
        Path, trtexec="--calib={}", compares=True)

    atol: float | None = _row(None, "ATOL", "judge the outputs by this, not by the noise", _ERROR,
        compares=True)
    rtol: float | None = _row(None, "RTOL", "likewise", _ERROR, compares=True)
    judge: str = _row("", "MODULE:FUNCTION",
        "or by your own function(name, expected, actual)", runs_code=True, compares=True)
    build_only: bool = _row(False, "", "run nothing, and pass if the model builds")
    strategy: str = _row("auto", "", "binary uses a few marks a build", str, ("auto", "binary"))
    max_marks: int = _row(256, "N", "in one build (256)", _COUNT)
    rebuilds: int | None = _row(None, "N", "build N more times, for flaky builds", at_least(0),
        compares=True)
    max_builds: int | None = _row(None, "N", "then report the suspects left", _COUNT, spends=True)
    time_limit: float | None = _row(None, "SECONDS", "likewise", _SECONDS, spends=True)
    build_timeout: float | None = _row(None, "SECONDS",
        "for each stage of each build (1800, and down to 120 for a small cut)", _SECONDS,
        spends=True)
    max_memory: str | None = _row(None, "SIZE", "of the host (what is free)", spends=True)
    workers: int | None = _row(None, "N", "builds at a time (as many as fit)", _COUNT, spends=True)
    journal: Path | None = _row(None, "DIR", "(~/.cache/bisect-trt/journal)", Path, spends=True)
    journal_size: str | None = _row(None, "SIZE", "the most that it holds (4G)", spends=True)
    no_journal: bool = _row(False, "", "neither recall nor keep any build", spends=True)
    # fmt: on

    def changes(self, saved: bool = False) -> dict[str, Any]:
        """The fields that are not at their default. `saved`: only those that findings keep."""
        kept = (name for name, flag in FLAGS.items() if not (saved and flag.spends))
        return {n: getattr(self, n) for n in kept if getattr(self, n) not in (DEFAULTS[n], [])}

    def flags(self, saved: bool = False) -> tuple[str, ...]:
        """As they would be typed after the model."""
        words = tuple(
            flag_of(name) if item is True else f"{flag_of(name)}={item}"
            for name, value in self.changes(saved).items()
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
    for name in (*request.about_values(), *also_given) if request.build_only else ():
        raise InputError(
            f"{flag_of(name)} is about the model's results, and --build-only runs nothing.",
            "Leave out one of the two.",
        )


def add_problem_flags(parser: argparse.ArgumentParser, model: str = "the ONNX file") -> None:
    parser.add_argument("model", type=Path, help=model)
    for name, flag in FLAGS.items():
        if name in _HEADINGS:
            add = parser.add_argument_group(_HEADINGS[name]).add_argument
        others = [word for word in flag.usage.split() if word.startswith("-")]
        value = flag.usage.split()[len(others) :]
        how: dict[str, Any] = {
            "type": flag.read,
            "choices": flag.choices,
            "default": DEFAULTS[name],
        }
        how["metavar"] = value[0].rstrip(".") if value else None
        if DEFAULTS[name] == ():
            many = flag.usage.endswith("...")
            how.update(
                default=[], action="extend" if many else "append", nargs="+" if many else None
            )
        how = {"action": "store_true"} if DEFAULTS[name] is False else how
        add(flag_of(name), *others, dest=name, help=flag.help, **how)


def parse_flags(model: Path, flags: Sequence[str], whose: str) -> Request:
    """For flags that come from a file, where a mistake must not end the process."""

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(f"{whose} are not valid: {message}.", "See `bisect-trt run --help`.")

    add_problem_flags(parser := Parser(add_help=False, allow_abbrev=False))
    return replace(request_from(parser.parse_args(["model", *flags])), model=model)


def request_from(arguments: argparse.Namespace) -> Request:
    return Request(arguments.model, **{name: getattr(arguments, name) for name in FLAGS})


def parse_size(text: str) -> int:
    """Bytes. A bare number is MiB, as in trtexec."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([bkmg])(?:i?b)?)?", text.strip().lower())
    if found is None:
        raise InputError(f"Cannot read the size '{text}'.", "Write it as 4096, 4096M or 4G.")
    return int(float(found[1]) * _UNITS[found[2] or "m"])
