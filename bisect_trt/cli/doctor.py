"""`bisect-trt doctor`: check this machine."""

from __future__ import annotations

import argparse

from bisect_trt.cli.help import add_command
from bisect_trt.core.options import FLAGS

_EXAMPLES = {
    "See what this machine has, and what to install": "doctor",
    "Check another machine": 'doctor --via "ssh jetson"',
    "Confirm a version of TensorRT": "doctor --python /opt/trt/bin/python --self-test",
}


def register(commands: argparse._SubParsersAction) -> None:
    parser = add_command(
        commands,
        "doctor",
        usage="[--python PATH] [--via COMMAND] [--self-test]",
        summary="check the driver, the GPU and the engines",
        description="Runs a tiny model on each engine that is installed, and says what is missing.",
        examples=_EXAMPLES,
        exit_status="0 the machine is fit, 2 bad usage, 3 something that a run needs is missing.",
        allow_abbrev=True,
    )
    parser.add_argument("--python", metavar="PATH", help="the Python interpreter that has TensorRT")
    parser.add_argument("--via", default="", metavar="COMMAND", help=FLAGS["via"].help)
    parser.add_argument(
        "--self-test", action="store_true", help="try each behaviour of TensorRT that a run needs"
    )
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from rich.text import Text

    from bisect_trt.cli.self_test import self_test
    from bisect_trt.report.terminal import make_console
    from bisect_trt.report.text import printable
    from bisect_trt.session.doctor import checkup

    console, fit = make_console(), True
    checks = self_test if arguments.self_test else checkup
    for check in checks(arguments.python, arguments.via):
        if check.passed:
            mark = ("ok   ", "green")
        elif check.optional:
            mark = ("note ", "yellow")
        else:
            mark, fit = ("FAIL ", "red"), False
        line = Text.assemble(mark, (f"{check.subject}: ", "bold"), printable(check.detail))
        console.print(line, soft_wrap=True)  # Its commands are pasted, so no break goes in.
    return 0 if fit else 3
