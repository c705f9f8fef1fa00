"""Reads a pasted trtexec line. No flag of it is dropped in silence."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bisect_trt.errors import InputError
from bisect_trt.inputs.shell import commands_in
from bisect_trt.options import DEFAULTS, FLAGS

# These change what trtexec prints, saves or times, or where it keeps things, and never the numbers.
_HARMLESS = frozenset(
    """onnx saveEngine verbose v iterations warmUp duration sleepTime idleTime avgRuns percentile
    streams infStreams threads useSpinWait noSpinWait noDataTransfers includeDataTransfers
    useCudaGraph noCudaGraph useManagedMemory exposeDMA dumpOutput dumpProfile dumpLayerInfo
    dumpRefit exportTimes exportOutput exportProfile exportLayerInfo profilingVerbosity nvtxMode
    separateProfileRun skipInference buildOnly explicitBatch explicitPrecision monitorMemory tempdir
    tempfileControls dumpRawBindingsToFile runtimeCacheFile dumpOptimizationProfile timeDeserialize
    timeRefit useGpu avgTiming minTiming noBuilderCache noCompilationCache errorOnTimingCacheMiss
    persistentCacheRatio allocationStrategy asyncFileReader getPlanVersionOnly allowGPUFallback
    excludeLeanRuntime setPluginsToSerialize saveDebugTensors saveAllDebugTensors""".split()
)
_DEFAULTS = frozenset(
    """sparsity=disable precisionConstraints=none hardwareCompatibilityLevel=none maxTactics=-1
    runtimePlatform=SameAsBuild tilingOptimizationLevel=0 useDLACore=-1 maxAuxStreams=-1
    useRuntime=full""".split()
)
_REFUSED = {
    "int8": "implicit INT8 picks its own scales, so no reference can follow it",
    "best": "it leaves the choice among FP16, BF16 and implicit INT8 to the builder",
    "useDLACore": "building for the DLA is not supported",
}
_PRECISIONS = ("fp16", "bf16", "int8", "fp8", "int4", "best")
_BOUNDS = ("minShapes", "optShapes", "maxShapes")
_PROGRAM = re.compile(r"(?:.*[/\\])?(?:trtexec|tensorrt_rtx)(?:\.exe)?", re.IGNORECASE)
# The variables that TensorRT or the libraries under it read. Any other is the user's own.
_READ_BY_ENGINES = re.compile(r"LD_PRELOAD|NVIDIA_TF32|CUDA_VISIBLE|CUBLAS|CUDNN|__LUNOWUD")


@dataclass
class TrtexecCommand:
    """What a line says to every version. `trtexec_versions` has what depends on one."""

    options: dict[str, Any] = field(default_factory=dict)  # By the names of our own flags.
    unhonoured: list[str] = field(default_factory=list)
    given: list[str] = field(default_factory=list)  # The name of every flag, as trtexec has it.
    needs_quantizers: str = ""  # `--int8` is harmless if the model holds its own scales.
    switched_off: list[str] = field(default_factory=list)  # By `--stronglyTyped`.


def parse_trtexec(line: str) -> TrtexecCommand:
    try:
        variables, words = _the_call(commands_in(line))
    except ValueError as error:
        raise InputError(
            f"Cannot read the --trtexec line: {error}.", "Check its quotes."
        ) from error

    command = TrtexecCommand()
    flags: list[list[str]] = []
    for word in words:
        if word.startswith("-"):
            flags.append([word.lstrip("-").partition("=")[0], word.partition("=")[2]])
        elif flags and not flags[-1][1] and word[:1] not in "$`%":
            flags[-1][1] = word
        else:
            command.unhonoured.append(word)  # Such as $FLAGS, which may stand for anything.
    command.given = [name for name, _ in flags]
    for name, value in _profiles_in_order(flags):
        if name in _PRECISIONS and "stronglyTyped" in command.given:
            command.switched_off.append(f"--{name}")
        elif not _honour(command, name, value):
            command.unhonoured.append(f"--{name}={value}" if value else f"--{name}")
    if "noBuilderCache" in command.given:
        command.options.pop("timing_cache", None)
    for name, value in variables.items():
        if not _honour_variable(command.options, name, value):
            command.unhonoured.append(f"{name}={value}")
    return command


def refuse(flag: str) -> InputError:
    return InputError(
        f"trtexec's --{flag} cannot be reproduced: {_REFUSED[flag]}.",
        "Give --int8 with its calibration cache as --calib, or leave the flag out."
        if flag != "useDLACore"
        else "Leave the flag out to check the model on the GPU.",
    )


def show_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def _the_call(commands: list[list[str]]) -> tuple[dict[str, str], list[str]]:
    """The variables that are set before trtexec, and its words. Its name may be left out."""
    words = [word for command in commands for word in (*command, None)]
    flags = [n for n, word in enumerate(words) if word and word.startswith("-")]
    named = (
        n + 1
        for n, word in enumerate(words)
        if word and _PROGRAM.fullmatch(word) and words[n + 1] and word[0] != "-"
    )
    starts = [start for start in named if start in flags]
    start = (starts or flags or [len(words)])[0]
    settings = (re.fullmatch(r"(\w+)=(.*)", word or "") for word in words[:start])
    rest = [*words[start:], None]
    return {s[1]: s[2] for s in settings if s}, list(filter(None, rest[: rest.index(None)]))


def _profiles_in_order(flags: list[list[str]]) -> list[list[str]]:
    """Ours go by position, and each has all three bounds. trtexec's go by `--profile=N`."""
    if not any(name == "profile" for name, _ in flags):
        return flags
    profiles: dict[str, dict[str, str]] = {}
    others, number = [], ""
    for name, value in flags:
        if name == "profile":
            profiles.setdefault(number := value, {})
        elif name in _BOUNDS:
            profiles.setdefault(number, {})[name] = value
        else:
            others.append([name, value])
    for number in map(str, range(len(profiles))):
        if not (given := profiles.get(number)):
            raise InputError(
                f"The --trtexec line has no shapes for profile {number}.",
                "Number the profiles from 0, and put each one's shapes after its --profile.",
            )
        best = given.get("optShapes") or given.get("maxShapes") or given["minShapes"]
        others += [[bound, given.get(bound, best)] for bound in _BOUNDS]
    return others


def _honour(command: TrtexecCommand, name: str, value: str) -> bool:
    options = command.options
    if name in _HARMLESS or f"{name}={value}" in _DEFAULTS or name in ("fp8", "int4"):
        return True
    if name in ("int8", "best"):
        command.needs_quantizers = name
        options.update({"fp16": True} if name == "best" else {})
    elif name in _REFUSED:
        raise refuse(name)
    elif name == "loadInputs":
        entries = re.findall(r"('[^']+'|.+?):((?:[A-Za-z]:[\\/])?[^,:]+)(?:,|$)", value)
        options["inputs"] = [f"{key.strip(chr(39))}={path}" for key, path in entries]
    elif name == "memPoolSize":  # The DLA's pools are idle in a build for the GPU.
        pools = (pool for pool in value.split(",") if not pool.startswith("dla"))
        return not [pool for pool in pools if not _take(options, f"--{name}={pool}")]
    else:
        return _take(options, f"--{name}={value}" if value else f"--{name}")
    return True


def _honour_variable(options: dict[str, Any], name: str, value: str) -> bool:
    if (name, value) == ("NVIDIA_TF32_OVERRIDE", "0"):
        options["no_tf32"] = True
    elif name == "CUDA_VISIBLE_DEVICES" and name not in os.environ:
        chosen = "".join(value.split(",")[options.get("device", 0) :][:1])
        return _take(options, f"--device={chosen}")
    elif _READ_BY_ENGINES.match(name):
        return os.environ.get(name) == value
    return True


def _take(options: dict[str, Any], given: str) -> bool:
    """By the spellings in the table of flags. A value with commas in it is a list."""
    for name, flag in FLAGS.items():
        for spelling in flag.trtexec.split():
            if not (found := re.fullmatch(spelling.format("(.+)"), given)):
                continue
            if DEFAULTS[name] == ():
                listed = [found[1]] if "SHAPES" in flag.usage else found[1].split(",")
                options.setdefault(name, []).extend(listed)
                return True
            try:
                value = flag.read(found[1]) if found.groups() else True
            except (ValueError, argparse.ArgumentTypeError):
                return False
            if fits := flag.choices is None or value in flag.choices:
                options[name] = value
            return fits
    return False
