"""What `run` and `fix` share: progress, saving as it goes, Ctrl-C, and the reports."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import signal

from bisect_trt.cli.destination import consoles, reserve
from bisect_trt.core import findings
from bisect_trt.core.findings import Findings, Fix
from bisect_trt.core.options import Request
from bisect_trt.diagnose.record import Record
from bisect_trt.errors import BisectError
from bisect_trt.fix.advice import advise
from bisect_trt.fix.verifiable import check_at_the_start
from bisect_trt.report.files import check_html_path, write_html
from bisect_trt.report.progress import show_progress
from bisect_trt.report.terminal import draw
from bisect_trt.session import Afterwards, investigate
from bisect_trt.session.start import budget_of
from bisect_trt.system.destinations import is_stream

_NOT_BEGUN = Fix("unverified", "The diagnosis did not end, so no model was written.")


def conduct(
    request: Request,
    arguments: argparse.Namespace,
    afterwards: Afterwards | None,
    saved: Findings | None = None,
    *,
    to_cure: bool = False,
) -> Findings:
    flags = ("json", "html", "bundle", "output")
    progress, console = consoles({f"--{flag}": getattr(arguments, flag, None) for flag in flags})
    if arguments.html:
        check_html_path(arguments.html)
    destination = reserve(request.model, arguments.json)

    def save_so_far(record: Record) -> None:
        if not is_stream(destination.json):  # A stream takes one document, at the end.
            findings.save(dataclasses.replace(record.findings(), complete=False), destination.json)

    budget = budget_of(request)
    with show_progress(progress, budget) as update:
        record = Record(budget, save_so_far, update)
        try:
            investigate(
                request,
                record,
                destination.log,
                afterwards,
                saved,
                full_pictures=bool(arguments.html),
                advise=advise,
                to_cure=to_cure,
                first=check_at_the_start if to_cure else lambda problem, session: None,
            )
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            record.cut_short("The run was interrupted.")
        except BaseException as error:
            if record.findings().experiments or not isinstance(error, BisectError):
                with contextlib.suppress(Exception):  # The first error is the one to tell.
                    record.cut_short("The run was stopped by an error.")
                    findings.save(record.findings(), destination.json)
            raise
        finally:
            destination.tidy()

    result = record.findings()
    findings.save(result, destination.json)
    files = [str(destination.json)]
    if arguments.html:
        files += map(str, write_html(result, arguments.html))
    if destination.log and destination.log.exists():
        files.append(f"engine log in {destination.log}")
    shown = result
    if to_cure and result.fix is None:  # `fix` was stopped during its diagnosis.
        shown = dataclasses.replace(result, fix=_NOT_BEGUN)
    draw(shown, console, ", ".join(files))
    return result
