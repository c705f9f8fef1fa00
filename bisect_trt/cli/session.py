"""What `run` and `fix` share: progress, saving as it goes, Ctrl-C, and the reports."""

from __future__ import annotations

import argparse
import signal

from bisect_trt import findings
from bisect_trt.api import Afterwards, investigate
from bisect_trt.cli.destination import reserve
from bisect_trt.diagnose.casebook import Casebook
from bisect_trt.diagnose.equipment import budget_of
from bisect_trt.findings import Findings
from bisect_trt.report.files import check_html_path, write_html
from bisect_trt.report.progress import show_progress
from bisect_trt.report.terminal import draw, make_console
from bisect_trt.request import Request


def conduct(
    request: Request,
    arguments: argparse.Namespace,
    afterwards: Afterwards | None,
    saved: Findings | None = None,
) -> Findings:
    if arguments.html:
        check_html_path(arguments.html)
    destination = reserve(request.model, arguments.json)
    budget = budget_of(request)
    book = Casebook(budget)
    book.on_change = lambda: findings.save(book.findings(), destination.json)
    try:
        with show_progress(make_console(stderr=True)) as update:
            book.on_progress = lambda now: update(now.step, now.builds, now.suspects)
            investigate(
                request,
                budget,
                book,
                destination.log,
                afterwards,
                saved,
                full_pictures=bool(arguments.html),
            )
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        book.cut_short("The run was interrupted.")
    finally:
        destination.tidy()

    result = book.findings()
    findings.save(result, destination.json)
    files = [str(destination.json)]
    files += map(str, write_html(result, arguments.html) if arguments.html else ())
    files += [f"engine log in {destination.log}"] * destination.log.exists()
    draw(result, make_console(), ", ".join(files))
    return result
