"""trtexec's flags, read and written. No flag of a pasted line is dropped in silence."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bisect_trt.errors import InputError
from bisect_trt.experiment import BuildConfig

# These change what trtexec prints, saves or times, and never the numbers.
_HARMLESS = frozenset(
    """onnx saveEngine verbose iterations warmUp duration sleepTime idleTime avgRuns
    percentile streams infStreams threads useSpinWait noDataTransfers useCudaGraph
    useManagedMemory exposeDMA dumpOutput dumpProfile dumpLayerInfo dumpRefit
    exportTimes exportOutput exportProfile exportLayerInfo profilingVerbosity nvtxMode
    separateProfileRun skipInference buildOnly explicitBatch monitorMemory tempdir
    useProfile dumpRawBindingsToFile runtimeCacheFile dumpOptimizationProfile
    timeDeserialize useGpu""".split()
)
_REFUSED = {
    "int8": "implicit INT8 picks its own scales, so no reference can follow it",
    "calib": "implicit INT8 picks its own scales, so no reference can follow it",
    "best": "it includes implicit INT8, whose scales no reference can follow",
    "useDLACore": "building for the DLA is not supported",
}
_SWITCHES = {"noTF32": "no_tf32", "stronglyTyped": "strongly_typed", "fp16": "fp16", "bf16": "bf16"}
_SHAPES = {
    "minShapes": "min_shapes",
    "optShapes": "opt_shapes",
    "maxShapes": "max_shapes",
    "shapes": "shapes",
}
_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


@dataclass
class TrtexecCommand:
    options: dict[str, Any] = field(default_factory=dict)  # By the names of our own flags.
    unhonoured: list[str] = field(default_factory=list)
    needs_quantizers: bool = False  # `--int8` is harmless if the model holds its own scales.


def parse_size(text: str) -> int:
    """Bytes. A bare number is MiB, as in trtexec."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([bkmg])(?:i?b)?)?", text.strip().lower())
    if found is None:
        raise InputError(f"Cannot read the size '{text}'.", "Write it as 4096, 4096M or 4G.")
    return int(float(found[1]) * _UNITS[found[2] or "m"])


def parse_trtexec(line: str) -> TrtexecCommand:
    # Undo the line breaks of sh, cmd and PowerShell, and the dashes and quotes of word processors.
    line = re.sub(r"[\\^`]\s*\n", " ", line).translate(
        {0x2013: "--", 0x2014: "--", 0x201C: '"', 0x201D: '"', 0x2018: "'", 0x2019: "'", 0xA0: " "}
    )
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise InputError(
            f"Cannot read the --trtexec line: {error}.", "Check its quotes."
        ) from error

    command = TrtexecCommand()
    flags: list[list[str]] = []
    for word in words:
        if re.match(r"\||\d?>|&>", word):
            break
        if word.startswith("-"):
            flags.append([word.lstrip("-").partition("=")[0], word.partition("=")[2]])
        elif flags and not flags[-1][1]:
            flags[-1][1] = word
    for name, value in flags:
        if not _honour(command, name, value):
            command.unhonoured.append(f"--{name}={value}" if value else f"--{name}")
    return command


def refuse(flag: str) -> InputError:
    return InputError(
        f"trtexec's --{flag} cannot be reproduced: {_REFUSED[flag]}.",
        "Quantise the model with Q/DQ nodes, or leave the flag out to check the rest."
        if flag != "useDLACore"
        else "Leave the flag out to check the model on the GPU.",
    )


def _honour(command: TrtexecCommand, name: str, value: str) -> bool:
    options = command.options
    if name in ("int8", "fp8", "int4"):
        command.needs_quantizers = command.needs_quantizers or name == "int8"
    elif name in _REFUSED:
        raise refuse(name)
    elif name in _SWITCHES:
        options[_SWITCHES[name]] = True
    elif name in _SHAPES:
        options.setdefault(_SHAPES[name], []).append(value)
    elif name in ("plugins", "staticPlugins"):
        options.setdefault("plugins", []).extend(value.split(","))
    elif name == "builderOptimizationLevel" and value.isdecimal():
        options["optimization_level"] = int(value)
    elif name == "workspace" or (name == "memPoolSize" and re.fullmatch(r"workspace:[^,]+", value)):
        options["workspace"] = value.removeprefix("workspace:")
    elif name == "timingCacheFile":
        options["timing_cache"] = value
    elif name == "loadEngine":
        options["engine"] = value
    elif name == "loadInputs":
        entries = re.findall(r"('[^']+'|.+?):((?:[A-Za-z]:[\\/])?[^,:]+)(?:,|$)", value)
        options["inputs"] = [f"{key.strip(chr(39))}={path}" for key, path in entries]
    elif name == "sparsity" and value in ("enable", "disable"):
        options["sparse_weights"] = value == "enable"
    elif name in ("inputIOFormats", "outputIOFormats"):
        return set(value.split(",")) == {"fp32:chw"}
    else:
        # Our profiles follow the order of the shape flags, which --profile only numbers.
        return name in _HARMLESS or name == "profile" or (name, value) == ("device", "0")
    return True


def show_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def show_config(config: BuildConfig) -> list[str]:
    level, workspace = config.optimization_level, config.workspace_bytes
    asked = {
        f"--{config.precision}": config.precision,
        "--stronglyTyped": config.strongly_typed,
        "--noTF32": not config.tf32,
        f"--builderOptimizationLevel={level}": level is not None,
        f"--memPoolSize=workspace:{(workspace or 0) >> 20}": workspace,
        "--sparsity=enable": config.sparse_weights,
    }
    flags = [flag for flag, on in asked.items() if on]
    return flags + [f"--staticPlugins={plugin}" for plugin in config.plugins]
