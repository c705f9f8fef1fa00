"""`bisect-trt doctor`: check this machine."""

from __future__ import annotations

import argparse

from bisect_trt.options import FLAGS


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("doctor", help="check the driver, the GPU and the engines")
    parser.add_argument("--python", metavar="PATH", help="has TensorRT")
    parser.add_argument("--via", default="", metavar="COMMAND", help=FLAGS["via"].help)
    parser.add_argument(
        "--self-test", action="store_true", help="try each behaviour of TensorRT that a run needs"
    )
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from rich.text import Text

    from bisect_trt.report.terminal import make_console
    from bisect_trt.report.text import printable
    from bisect_trt.self_test import self_test
    from bisect_trt.session.doctor import checkup

    console, fit = make_console(), True
    for check in (self_test if arguments.self_test else checkup)(arguments.python, arguments.via):
        fit = fit and (check.passed or check.optional)
        mark = (
            ("ok   ", "green")
            if check.passed
            else ("note ", "yellow")
            if check.optional
            else ("FAIL ", "red")
        )
        line = Text.assemble(mark, (f"{check.subject}: ", "bold"), printable(check.detail))
        console.print(line, soft_wrap=True)  # Its commands are pasted, so no break goes in.
    return 0 if fit else 3
