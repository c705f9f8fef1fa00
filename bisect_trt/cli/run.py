"""`bisect-trt run`: diagnose a model."""

from __future__ import annotations

import argparse
import functools
import signal
from pathlib import Path

from bisect_trt.cli.options import add_problem_flags, request_from


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "run", help="find and prove the fault in a model", allow_abbrev=False
    )
    add_problem_flags(parser)
    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="FILE", help="default: MODEL.findings.json, under a new name")
    add("--bundle", type=Path, metavar="DIR", help="write a minimal, verified bug report here")
    add("--anonymize", action="store_true", help="keep your names and values out of the bundle")
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt import findings
    from bisect_trt.api import investigate
    from bisect_trt.bundle.write import check_bundle_folder, write_bundles
    from bisect_trt.cli.destination import reserve
    from bisect_trt.diagnose.casebook import Casebook
    from bisect_trt.diagnose.equipment import budget_of
    from bisect_trt.report.progress import show_progress
    from bisect_trt.report.terminal import draw, make_console

    request = request_from(arguments)
    check_bundle_folder(arguments.bundle, arguments.anonymize)
    bundle = functools.partial(write_bundles, arguments.bundle, arguments.anonymize)
    destination = reserve(request.model, arguments.json)
    budget = budget_of(request)
    book = Casebook(budget)
    book.on_change = lambda: findings.save(book.findings(), destination.json)
    try:
        with show_progress(make_console(stderr=True)) as update:
            book.on_progress = lambda now: update(now.step, now.builds, now.suspects)
            investigate(
                request, budget, book, destination.log, bundle if arguments.bundle else None
            )
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        book.cut_short("The run was interrupted.")
    finally:
        destination.tidy()

    result = book.findings()
    findings.save(result, destination.json)
    log = f", engine log in {destination.log}" if destination.log.exists() else ""
    draw(result, make_console(), f"{destination.json}{log}")
    return result.exit_status
