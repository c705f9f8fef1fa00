"""`bisect-trt sweep`: run many models, and report them together."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
from pathlib import Path

from bisect_trt.destinations import check_writable, is_stream, write_whole
from bisect_trt.errors import InputError
from bisect_trt.options import FLAGS, at_least, split_words


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "sweep",
        help="run many models, here or on Ray",
        epilog="Exit status: 0 every row passes, 1 a row has a fault (with --fail-on new, a new "
        "one), 2 bad usage, 3 a row could not be checked.",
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
    add("--build-only", action="store_true", help="run nothing, and pass each row that builds")
    add("--flags", default="", metavar="FLAGS", help="for every run, as --flags='--no-tf32'")
    add("--jobs", type=at_least(1), metavar="N", help="rows at a time (one for each GPU)")
    add("--ray", nargs="?", const="", metavar="ADDRESS", help="run the rows on a Ray cluster")
    add(
        "--json", type=Path, default=Path("sweep.json"), metavar="FILE", help="resumed (sweep.json)"
    )
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
    add("--html", type=Path, metavar="FILE", help="also write a page that links each row's report")
    add("--compare", type=Path, metavar="FILE", help="an earlier sweep's JSON")
    add(
        "--fail-on",
        choices=("any", "new"),
        default="any",
        help="with new, a fault that the --compare sweep has too does not fail (any)",
    )
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from rich.text import Text

    from bisect_trt.cli.destination import consoles
    from bisect_trt.inputs.judge import located
    from bisect_trt.report.text import printable
    from bisect_trt.sweep import gate, page, record, reports
    from bisect_trt.sweep.cluster import run_on_ray
    from bisect_trt.sweep.conduct import Executor, conduct
    from bisect_trt.sweep.local import run_locally
    from bisect_trt.sweep.plan import BUILD_ONLY, has_via, read_plan

    if arguments.fail_on == "new":
        _check_baseline(arguments.compare, arguments.json)
    flags = _split(arguments.flags) + [f"--via={arguments.via}"] * bool(arguments.via)
    flags += [BUILD_ONLY] * arguments.build_only
    if arguments.judge:  # The rows run in the sweep's folder, so it is found from here first.
        flags.append(f"--judge={located(arguments.judge)}")
    plan = read_plan(arguments.source, arguments.precision, arguments.python, flags)
    outputs = {"--json": arguments.json, "--junit": arguments.junit, "--html": arguments.html}
    progress, console = consoles(outputs)
    _check_destinations(arguments.json, arguments.junit)
    if arguments.html:
        _check_apart(arguments.html, arguments.json, arguments.junit)
        page.check_paths(arguments.html, list(plan.saved.values()))
    earlier = record.load(arguments.compare) if arguments.compare else None
    at_once = arguments.jobs or (1 if has_via(flags) else None)  # Our GPUs are not those used.
    executor: Executor = functools.partial(run_locally, at_once=at_once)
    if arguments.ray is not None:
        executor = functools.partial(run_on_ray, address=arguments.ray, tell=progress.print)
    count = itertools.count(1)

    def tell(entry: record.Entry) -> None:
        line = f"{next(count)}/{len(plan.rows)} {entry.row.model} {entry.row.title()}"
        progress.print(Text(printable(f"{line.strip()}: {entry.label}")), soft_wrap=True)

    if plan.left_out:
        progress.print(Text(f"--build-only leaves out the file's {', '.join(plan.left_out)}."))
    sweep = conduct(plan, executor, arguments.json, earlier, tell, arguments.fail_on)
    if arguments.junit:
        write_whole(arguments.junit, reports.junit(sweep))
    if arguments.html:
        page.write(sweep, arguments.html)
    reports.draw(sweep, console)
    resumes = not sweep.complete and not is_stream(arguments.json)
    ending = "Interrupted. " * (not sweep.complete)
    ending += "The same command resumes from" if resumes else "Saved"
    also = f". The page is {arguments.html}" * bool(arguments.html)
    console.print(Text(printable(f"{ending} {arguments.json}{also}"), "dim"))
    return gate.exit_status(sweep)


def _split(flags: str) -> list[str]:
    try:
        return split_words(flags)
    except ValueError as error:
        raise InputError(f"--flags cannot be read: {error}.", "Check its quotes.") from error


def _check_baseline(earlier: Path | None, json: Path) -> None:
    if earlier is None:
        raise InputError("--fail-on new needs an earlier sweep.", "Give it with --compare FILE.")
    if os.path.realpath(earlier) == os.path.realpath(json):
        raise InputError(
            f"The results would replace {earlier}, and a second try would find no fault new.",
            "Give --json another name.",
        )


def _check_apart(html: Path, *others: Path | None) -> None:
    from bisect_trt.sweep.page import folder_of

    folder = os.path.realpath(folder_of(html))
    for path in (path for path in others if path and os.path.realpath(path) == folder):
        raise InputError(f"{path} is where the rows' reports go.", "Give --html another name.")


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
