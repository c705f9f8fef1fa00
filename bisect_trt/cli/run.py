"""`bisect-trt run`: diagnose a model."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from bisect_trt.cli.show import add_result_flags
from bisect_trt.options import add_problem_flags, request_from


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "run",
        usage="%(prog)s MODEL [--input FILE] [flags]",
        help="find and prove the fault in a model",
        allow_abbrev=False,
    )
    add_problem_flags(parser)
    add = add_result_flags(parser)
    add("--bundle", type=Path, metavar="DIR", help="write a minimal, verified bug report here")
    add("--anonymize", action="store_true", help="keep your names and values out of the bundle")
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt.bundle.write import check_bundle_folder, check_outside, write_bundles
    from bisect_trt.cli.session import conduct

    check_bundle_folder(arguments.bundle, arguments.anonymize)
    if arguments.anonymize:
        # Without --json, the findings go into the current folder.
        outputs = {"--json": arguments.json or Path("findings.json"), "--html": arguments.html}
        outputs["--journal"] = arguments.journal
        check_outside(arguments.bundle, {flag: path for flag, path in outputs.items() if path})
    bundle = functools.partial(write_bundles, arguments.bundle, arguments.anonymize)
    result = conduct(request_from(arguments), arguments, bundle if arguments.bundle else None)
    return result.exit_status
