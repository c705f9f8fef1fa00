"""What the flags of a trtexec command mean to us. None of them is dropped in silence."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bisect_trt.core.options import DEFAULTS, FLAGS
from bisect_trt.errors import InputError
from bisect_trt.inputs.trtexec_calls import call_for
from bisect_trt.inputs.trtexec_flags import TrtexecFlag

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
_REPEATABLE = (*_BOUNDS, "profile", "plugins", "staticPlugins", "dynamicPlugins", "memPoolSize")
_LOADED_INPUT = r"('[^']+'|.+?):((?:[A-Za-z]:[\\/])?[^,:]+)(?:,|$)"


@dataclass
class TrtexecCommand:
    """What a line says to every version. `trtexec_versions` has what depends on one."""

    options: dict[str, Any] = field(default_factory=dict)  # By the names of our own flags.
    taken: list[TrtexecFlag] = field(default_factory=list)  # The flags that gave those options.
    unhonoured: list[str] = field(default_factory=list)
    given: list[str] = field(default_factory=list)  # The name of every flag, as trtexec has it.
    needs_quantizers: str = ""  # `--int8` is harmless if the model holds its own scales.
    switched_off: list[str] = field(default_factory=list)  # By `--stronglyTyped`.


def parse_trtexec(line: str, model: Path) -> TrtexecCommand:
    """Of several commands in the line, it takes the one for this model."""
    call = call_for(line, model)
    _check_given_once([*call.settings, *(flag for flag in call.flags if flag.name == "onnx")])
    command = TrtexecCommand(unhonoured=list(call.unread), given=[name for name, _ in call.flags])
    for flag in _profiles_in_order(call.settings):
        if flag.name in _PRECISIONS and "stronglyTyped" in command.given:
            command.switched_off.append(f"--{flag.name}")
        elif _honour(command, flag):
            command.taken.append(flag)
        else:
            command.unhonoured.append(flag.shown())
    if "noBuilderCache" in command.given:
        command.options.pop("timing_cache", None)
    for name, value in call.variables.items():
        if not _honour_variable(command, name, value):
            command.unhonoured.append(name)
    return command


def own_flags(line: str, model: Path) -> str:
    """The line as it may be shared: trtexec's settings, and none of the words around them."""
    command = parse_trtexec(line, model)
    unhonoured = [word if word.startswith("--") else "..." for word in command.unhonoured]
    return shlex.join(["trtexec", *map(str, command.taken), *dict.fromkeys(unhonoured)])


def refuse(flag: str) -> InputError:
    return InputError(
        f"trtexec's --{flag} cannot be reproduced: {_REFUSED[flag]}.",
        "Give --int8 with its calibration cache as --calib, or leave the flag out."
        if flag != "useDLACore"
        else "Leave the flag out to check the model on the GPU.",
    )


def show_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


def _check_given_once(flags: Sequence[TrtexecFlag]) -> None:
    values: dict[str, str] = {}
    for name, value in flags:
        if values.setdefault(name, value) != value and name not in _REPEATABLE:
            raise InputError(
                f"The --trtexec line gives --{name} twice, with different values.",
                "Keep the one that your build uses.",
            )


def _profiles_in_order(flags: list[TrtexecFlag]) -> list[TrtexecFlag]:
    """Ours go by position, and each has all three bounds. trtexec's go by `--profile=N`."""
    if not any(name == "profile" for name, _ in flags):
        return flags
    profiles: dict[str, dict[str, str]] = {}
    others, number = [], ""
    for name, value in flags:
        if name == "profile":
            number = value
            profiles.setdefault(number, {})
        elif name in _BOUNDS:
            profiles.setdefault(number, {})[name] = value
        else:
            others.append(TrtexecFlag(name, value))
    for number in map(str, range(len(profiles))):
        if not (given := profiles.get(number)):
            raise InputError(
                f"The --trtexec line has no shapes for profile {number}.",
                "Number the profiles from 0, and put each one's shapes after its --profile.",
            )
        best = given.get("optShapes") or given.get("maxShapes") or given["minShapes"]
        others += [TrtexecFlag(bound, given.get(bound, best)) for bound in _BOUNDS]
    return others


def _honour(command: TrtexecCommand, flag: TrtexecFlag) -> bool:
    options, (name, value) = command.options, flag
    if f"{name}={value}" in _DEFAULTS or name in ("fp8", "int4", "noBuilderCache"):
        return True
    if name in ("int8", "best"):
        command.needs_quantizers = name
        if name == "best":
            options["fp16"] = True
    elif name in _REFUSED:
        raise refuse(name)
    elif name == "loadInputs":
        if not value or re.sub(_LOADED_INPUT, "", value):
            raise InputError(f"Cannot read trtexec's {flag}.", "Write it as NAME:FILE,NAME:FILE.")
        entries = re.findall(_LOADED_INPUT, value)
        options["inputs"] = [key.strip("'") + "=" + path for key, path in entries]
    elif name == "memPoolSize":  # The DLA's pools are idle in a build for the GPU.
        pools = (pool for pool in value.split(",") if not pool.startswith("dla"))
        taken = [_take(options, f"--{name}={pool}") for pool in pools]
        return all(taken)
    else:
        return _take(options, str(flag))
    return True


def _honour_variable(command: TrtexecCommand, name: str, value: str) -> bool:
    """One that we have a flag for becomes that flag. Any other must be set for us too."""
    if (name, value) == ("NVIDIA_TF32_OVERRIDE", "0"):
        flag = TrtexecFlag("noTF32")
    elif name == "CUDA_VISIBLE_DEVICES" and name not in os.environ:
        flag = TrtexecFlag(
            "device", "".join(value.split(",")[command.options.get("device", 0) :][:1])
        )
    else:
        return os.environ.get(name) == value
    if not _take(command.options, str(flag)):
        return False
    command.taken = [*(each for each in command.taken if each.name != flag.name), flag]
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
