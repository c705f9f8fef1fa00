"""The flags that describe a problem and how to search it."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from bisect_trt.errors import InputError
from bisect_trt.request import CANDIDATES, Request


def add_problem_flags(parser: argparse.ArgumentParser, model: str = "the ONNX file") -> None:
    parser.add_argument("model", type=Path, help=model)

    def group(title: str) -> Callable[..., object]:
        return parser.add_argument_group(title).add_argument

    def repeated(metavar: str) -> dict[str, Any]:
        return {"action": "append", "default": [], "metavar": metavar}

    add = group("inputs")
    add(
        "-i",
        "--input",
        dest="inputs",
        **repeated("[NAME=]FILE"),
        help="a tensor file or a folder of samples; repeatable (default: seeded random data)",
    )
    add("--expected", **repeated("[NAME=]FILE"), help="the outputs that your framework gave")
    add("--good", type=Path, metavar="MODEL", help="another export of the network that works")
    add("--shapes", **repeated("SHAPES"), help="shapes for random data and raw files")
    add("--seed", type=at_least(0), default=0, help="for random data")

    add = group("engines")
    add("--candidate", choices=CANDIDATES, help="default: the TensorRT that is installed")
    add("--reference", choices=("cpu", "cuda"), default="cpu", help="ONNX Runtime's provider")
    add(
        "--python",
        **repeated("PATH"),
        help="the interpreter that has the candidate; repeat it to compare versions",
    )
    add("--via", default="", metavar="COMMAND", help='reaches the candidate, as "ssh jetson"')

    add = group("your build (trtexec's spellings work too)")
    add("--trtexec", default="", metavar="LINE", help="your trtexec command line, in quotes")
    add("--fp16", action="store_true", help="build in FP16")
    add("--bf16", action="store_true", help="build in BF16")
    add("--no-tf32", "--noTF32", action="store_true", help="forbid TF32")
    add("--strongly-typed", "--stronglyTyped", action="store_true", help="obey the model's types")
    for bound in ("min", "opt", "max"):
        add(
            f"--{bound}-shapes",
            f"--{bound}Shapes",
            f"--trt-{bound}-shapes",
            nargs="+",
            action="extend",
            default=[],
            metavar="SHAPES",
            help="NAME:1x3x224x224; once a profile",
        )
    add(
        "--optimization-level",
        "--builderOptimizationLevel",
        type=int,
        choices=range(6),
        metavar="0-5",
        help="the builder's level",
    )
    add("--sparse-weights", action="store_true", help="as --sparsity=enable")
    add("--workspace", metavar="SIZE", help="the workspace limit: MiB, or 4G")
    add("--timing-cache", "--timingCacheFile", metavar="FILE", help="read, and never written")
    add("--plugins", "--staticPlugins", **repeated("LIBRARY"), help="a plugin library; repeatable")
    add("--provider-option", **repeated("KEY=VALUE"), help="for ONNX Runtime's TensorRT provider")
    add("--engine", "--loadEngine", metavar="FILE", help="check this engine against our rebuild")

    add = group("search")
    add("--atol", type=at_least(0.0), help="judge the outputs by this, not by the noise envelope")
    add("--rtol", type=at_least(0.0), help="likewise")
    add(
        "--strategy",
        choices=("auto", "binary"),
        default="auto",
        help="binary halves the suspects with a few marks a build",
    )
    add("--max-marks", type=at_least(1), default=256, metavar="N", help="in one build (256)")
    add("--rebuilds", type=at_least(0), metavar="N", help="build N more times, for flaky builds")
    add("--max-builds", type=at_least(1), metavar="N", help="then report the narrowest range")
    add("--time-limit", type=at_least(0.001), metavar="SECONDS", help="likewise")
    add("--build-timeout", type=at_least(0.001), metavar="SECONDS", help="for each stage (1800)")
    add("--workers", type=at_least(1), metavar="N", help="builds at a time (by cores and memory)")
    add("--journal", type=Path, metavar="DIR", help="default: ~/.cache/bisect-trt/journal")
    add("--journal-size", metavar="SIZE", help="the most that it holds (4G)")
    add("--no-journal", action="store_true", help="neither recall nor keep any build")


def parse_flags(model: Path, flags: Sequence[str], whose: str) -> Request:
    """For flags that come from a file, where a mistake must not end the process."""

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise InputError(f"{whose} are not valid: {message}.", "See `bisect-trt run --help`.")

    parser = Parser(add_help=False, allow_abbrev=False)
    add_problem_flags(parser)
    return dataclasses.replace(request_from(parser.parse_args(["model", *flags])), model=model)


def request_from(arguments: argparse.Namespace) -> Request:
    names = {field.name for field in dataclasses.fields(Request)}
    return Request(**{name: value for name, value in vars(arguments).items() if name in names})


def at_least(lowest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = type(lowest)(text)
        if not lowest <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return value

    return number
