"""`bisect-trt fix`: diagnose a model, and write one that works."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from bisect_trt.cli.options import add_problem_flags, add_result_flags, request_from

_EXIT_STATUS = {"fixed": 0, "not needed": 0, "not fixed": 1, "unverified": 3}


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "fix",
        usage="%(prog)s MODEL [--input FILE] -o FILE [flags]",
        help="write a model that avoids the fault, and verify it",
        epilog="Exit status: 0 fixed or nothing to fix, 1 no remedy works, 2 bad usage or input, "
        "3 no fix could be verified.",
        allow_abbrev=False,
    )
    add_problem_flags(parser, "the ONNX file, or the findings that `run` saved of it")
    add = add_result_flags(parser)
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a new ONNX file")
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt.cli.saved import resume
    from bisect_trt.cli.session import conduct
    from bisect_trt.fix.repair import repair
    from bisect_trt.fix.write import check_free

    request, saved = request_from(arguments), None
    if request.model.suffix == ".json":
        request, saved = resume(request)
    check_free(arguments.output)
    result = conduct(request, arguments, functools.partial(repair, arguments.output), saved)
    return _EXIT_STATUS[result.fix.status if result.fix else "unverified"]
