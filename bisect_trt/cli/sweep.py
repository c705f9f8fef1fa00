"""`bisect-trt sweep`: run many models, and report them together."""

from __future__ import annotations

import argparse
import functools
import itertools
import shlex
from pathlib import Path

from bisect_trt.destinations import check_writable, is_stream, write_whole
from bisect_trt.errors import InputError
from bisect_trt.options import FLAGS, at_least


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "sweep",
        help="run many models, here or on Ray",
        epilog="Exit status: 0 every row agrees, 1 a row has a fault, 2 bad usage, 3 neither.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("source", type=Path, help="a folder of models, or a TOML file")
    add(
        "--precision",
        action="append",
        default=[],
        choices=("as-is", "fp16", "bf16"),
        help="repeatable",
    )
    add("--python", action="append", default=[], metavar="PATH", help="an interpreter; repeatable")
    add("--via", default="", metavar="COMMAND", help=FLAGS["via"].help)
    add("--judge", default="", metavar="MODULE:FUNCTION", help="judges every row's outputs")
    add("--flags", default="", metavar="FLAGS", help="for every run, as --flags='--no-tf32'")
    add("--jobs", type=at_least(1), metavar="N", help="rows at a time (one for each GPU)")
    add("--ray", nargs="?", const="", metavar="ADDRESS", help="run the rows on a Ray cluster")
    add(
        "--json", type=Path, default=Path("sweep.json"), metavar="FILE", help="resumed (sweep.json)"
    )
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
    add("--compare", type=Path, metavar="FILE", help="an earlier sweep's JSON")
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from rich.text import Text

    from bisect_trt.cli.destination import consoles
    from bisect_trt.inputs.judge import located
    from bisect_trt.report.text import printable
    from bisect_trt.sweep import record, reports
    from bisect_trt.sweep.cluster import run_on_ray
    from bisect_trt.sweep.conduct import Executor, conduct
    from bisect_trt.sweep.local import run_locally
    from bisect_trt.sweep.plan import has_via, read_plan

    flags = _split(arguments.flags) + [f"--via={arguments.via}"] * bool(arguments.via)
    if arguments.judge:  # The rows run in the sweep's folder, so it is found from here first.
        flags.append(f"--judge={located(arguments.judge)}")
    plan = read_plan(arguments.source, arguments.precision, arguments.python, flags)
    progress, console = consoles({"--json": arguments.json, "--junit": arguments.junit})
    _check_destinations(arguments.json, arguments.junit)
    earlier = record.load(arguments.compare) if arguments.compare else None
    at_once = arguments.jobs or (1 if has_via(flags) else None)  # Our GPUs are not those used.
    executor: Executor = functools.partial(run_locally, at_once=at_once)
    if arguments.ray is not None:
        executor = functools.partial(run_on_ray, address=arguments.ray)
    count = itertools.count(1)

    def tell(entry: record.Entry) -> None:
        line = f"{next(count)}/{len(plan.rows)} {entry.row.model} {entry.row.setting()}"
        progress.print(Text(printable(f"{line.strip()}: {entry.verdict}")), soft_wrap=True)

    sweep = conduct(plan, executor, arguments.json, earlier, tell)
    if arguments.junit:
        write_whole(arguments.junit, reports.junit(sweep))
    reports.draw(sweep, console)
    resumes = not sweep.complete and not is_stream(arguments.json)
    ending = "Interrupted. " * (not sweep.complete)
    ending += "The same command resumes from" if resumes else "Saved"
    console.print(Text(printable(f"{ending} {arguments.json}"), "dim"))
    if any(entry.faulty for entry in sweep.entries):
        return 1
    return 0 if sweep.complete and all(entry.verdict == "agree" for entry in sweep.entries) else 3


def _split(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise InputError(f"--flags cannot be read: {error}.", "Check its quotes.") from error


def _check_destinations(json: Path, junit: Path | None) -> None:
    from bisect_trt.report.files import is_free_or_ours
    from bisect_trt.sweep.reports import JUNIT_MARK

    check_writable(json, "--json")
    if junit is None:
        return
    check_writable(junit, "--junit")
    if not is_free_or_ours(junit, JUNIT_MARK):
        raise InputError(
            f"{junit} is another file, and will not be replaced.", "Give --junit a new name."
        )
