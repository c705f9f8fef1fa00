"""trtexec's flags, read and written. No flag of a pasted line is dropped in silence."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bisect_trt.errors import InputError
from bisect_trt.experiment import BuildConfig
from bisect_trt.options import DEFAULTS, FLAGS

# These change what trtexec prints, saves or times, and never the numbers. Our profiles follow the
# order of the shape flags, which --profile only numbers.
_HARMLESS = frozenset(
    """onnx saveEngine verbose iterations warmUp duration sleepTime idleTime avgRuns
    percentile streams infStreams threads useSpinWait noDataTransfers useCudaGraph
    useManagedMemory exposeDMA dumpOutput dumpProfile dumpLayerInfo dumpRefit
    exportTimes exportOutput exportProfile exportLayerInfo profilingVerbosity nvtxMode
    separateProfileRun skipInference buildOnly explicitBatch monitorMemory tempdir
    useProfile dumpRawBindingsToFile runtimeCacheFile dumpOptimizationProfile
    timeDeserialize useGpu profile""".split()
)
_REFUSED = {
    "int8": "implicit INT8 picks its own scales, so no reference can follow it",
    "best": "it leaves the choice among FP16, BF16 and implicit INT8 to the builder",
    "useDLACore": "building for the DLA is not supported",
}


@dataclass
class TrtexecCommand:
    options: dict[str, Any] = field(default_factory=dict)  # By the names of our own flags.
    unhonoured: list[str] = field(default_factory=list)
    needs_quantizers: bool = False  # `--int8` is harmless if the model holds its own scales.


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
        "Give --int8 with its calibration cache as --calib, or leave the flag out."
        if flag != "useDLACore"
        else "Leave the flag out to check the model on the GPU.",
    )


def _honour(command: TrtexecCommand, name: str, value: str) -> bool:
    options = command.options
    if name in ("int8", "fp8", "int4"):
        command.needs_quantizers = command.needs_quantizers or name == "int8"
    elif name in _REFUSED:
        raise refuse(name)
    elif name == "loadInputs":
        entries = re.findall(r"('[^']+'|.+?):((?:[A-Za-z]:[\\/])?[^,:]+)(?:,|$)", value)
        options["inputs"] = [f"{key.strip(chr(39))}={path}" for key, path in entries]
    elif name in ("inputIOFormats", "outputIOFormats"):
        return set(value.split(",")) == {"fp32:chw"}
    elif name not in _HARMLESS and (name, value) not in (("device", "0"), ("sparsity", "disable")):
        return _take(options, f"--{name}={value}" if value else f"--{name}")
    return True


def _take(options: dict[str, Any], given: str) -> bool:
    """By the spellings in the table of flags. A value with commas in it is a list."""
    for name, flag in FLAGS.items():
        for spelling in flag.trtexec.split():
            value = "([0-9]+)" if flag.read is int else "([^,]+)" if flag.size else "(.+)"
            if found := re.fullmatch(spelling.format(value), given):
                if DEFAULTS[name] != ():
                    options[name] = flag.read(found[1]) if found.groups() else True
                else:
                    listed = [found[1]] if "SHAPES" in flag.usage else found[1].split(",")
                    options.setdefault(name, []).extend(listed)
                return True
    return False


def show_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def show_config(config: BuildConfig, polygraphy: bool = False) -> list[str]:
    """As trtexec spells it, or as Polygraphy does. A timing cache holds for one machine only."""
    words = ["--tf32"] * (polygraphy and config.tf32)
    for name, value in replace(config, timing_cache="").flags().items():
        flag = FLAGS[name]
        for item in value if isinstance(value, tuple) else [value]:
            spelt = flag.polygraphy.split() if polygraphy else flag.trtexec.split()[:1]
            words += [w.format(item >> 20 if flag.size and not polygraphy else item) for w in spelt]
    return words
