"""`bisect-trt sweep`: run many models, and report them together."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_trt.cli.help import add_command
from bisect_trt.core.options import FLAGS, at_least, split_words
from bisect_trt.errors import InputError
from bisect_trt.system.destinations import check_writable, is_stream, write_whole

if TYPE_CHECKING:
    from bisect_trt.sweep.record import Sweep

_EXAMPLES = {
    "Check every model in a folder, as it is and in FP16": (
        "sweep models/ --precision as-is --precision fp16"
    ),
    "After an upgrade, fail only on new faults": (
        "sweep models/ --json new.json --compare old.json --fail-on new"
    ),
    "In CI with no GPU": "sweep models/ --build-only --junit results.xml",
}


def register(commands: argparse._SubParsersAction) -> None:
    parser = add_command(
        commands,
        "sweep",
        usage="SOURCE [flags]",
        summary="check many models, here or on a Ray cluster",
        description="Does what `run` does for many models, and reports them in one table. A row is "
        "one model with one input, precision, profile and interpreter.",
        examples=_EXAMPLES,
        exit_status="0 every row passes, 1 a row has a fault (with --fail-on=new, a new one), "
        "2 bad usage, 3 a row could not be checked.",
    )
    add = parser.add_argument
    add(
        "source",
        type=Path,
        metavar="SOURCE",
        help="a folder of ONNX models with their inputs beside them, or a TOML file listing them",
    )
    add(
        "--precision",
        action="append",
        default=[],
        choices=("as-is", "fp16", "bf16"),
        help="the precision to build each model in. Repeat it for several (default: as-is)",
    )
    add("--python", action="append", default=[], metavar="PATH", help=FLAGS["python"].help)
    add("--via", default="", metavar="COMMAND", help=FLAGS["via"].help)
    add("--judge", default="", metavar="MODULE:FUNCTION", help=FLAGS["judge"].help)
    add("--build-only", action="store_true", help=FLAGS["build_only"].help)
    add(
        "--flags",
        default="",
        metavar="FLAGS",
        help="flags of `run` to give every row, in quotes, as --flags='--no-tf32'",
    )
    add(
        "--jobs",
        type=at_least(1),
        metavar="N",
        help="how many rows may run at once (default: one for each GPU)",
    )
    add(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="run the rows on the Ray cluster at this address, or on the one that Ray finds",
    )
    add(
        "--json",
        type=Path,
        default=Path("sweep.json"),
        metavar="FILE",
        help="where to save the results. Rows that it already holds are run again only if "
        "something has changed (default: sweep.json)",
    )
    add("--junit", type=Path, metavar="FILE", help="also write the results as JUnit XML")
    add("--html", type=Path, metavar="FILE", help="also write a page that links each row's report")
    add(
        "--compare",
        type=Path,
        metavar="FILE",
        help="the JSON of an earlier sweep, to say which faults are new and which are fixed",
    )
    add(
        "--fail-on",
        choices=("any", "new"),
        default="any",
        help="which faults fail the sweep: any, or only those that the --compare sweep lacks "
        "(default: any)",
    )
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt.cli.destination import consoles
    from bisect_trt.report.layout import unbroken
    from bisect_trt.sweep import gate, page, record, reports
    from bisect_trt.sweep.cluster import run_on_ray
    from bisect_trt.sweep.conduct import Executor, conduct
    from bisect_trt.sweep.local import run_locally
    from bisect_trt.sweep.plan import has_via, read_plan

    if arguments.fail_on == "new":
        _check_baseline(arguments.compare, arguments.json)
    flags = _flags_for_every_row(arguments)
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
        progress.print(unbroken(f"{line.strip()}: {entry.label}"), soft_wrap=True)

    if plan.left_out:
        left_out = f"--build-only leaves out the file's {', '.join(plan.left_out)}."
        progress.print(unbroken(left_out), soft_wrap=True)
    sweep = conduct(plan, executor, arguments.json, earlier, tell, arguments.fail_on)
    if arguments.junit:
        write_whole(arguments.junit, reports.junit(sweep))
    if arguments.html:
        page.write(sweep, arguments.html)
    reports.draw(sweep, console)
    console.print(unbroken(_where_saved(sweep, arguments), "dim"), soft_wrap=True)
    return gate.exit_status(sweep)


def _where_saved(sweep: Sweep, arguments: argparse.Namespace) -> str:
    if sweep.complete:
        saved = f"Saved {arguments.json}"
    elif is_stream(arguments.json):
        saved = f"Interrupted. Saved {arguments.json}"
    else:
        saved = f"Interrupted. The same command resumes from {arguments.json}"
    if arguments.html:
        saved += f". The page is {arguments.html}"
    return saved


def _flags_for_every_row(arguments: argparse.Namespace) -> list[str]:
    from bisect_trt.inputs.judge import located
    from bisect_trt.sweep.plan import BUILD_ONLY

    try:
        flags = split_words(arguments.flags)
    except ValueError as error:
        raise InputError(f"--flags cannot be read: {error}.", "Check its quotes.") from error
    if arguments.via:
        flags.append(f"--via={arguments.via}")
    if arguments.build_only:
        flags.append(BUILD_ONLY)
    if arguments.judge:  # The rows run in the sweep's folder, so it is found from here first.
        flags.append(f"--judge={located(arguments.judge)}")
    return flags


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
    for path in others:
        if path and os.path.realpath(path) == folder:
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
