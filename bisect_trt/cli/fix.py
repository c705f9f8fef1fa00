"""`bisect-trt fix`: diagnose a model, and write one that works."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_trt.cli.show import add_result_flags
from bisect_trt.destinations import behind_links, is_stream, write_whole
from bisect_trt.errors import InconclusiveError
from bisect_trt.options import add_problem_flags, request_from

if TYPE_CHECKING:
    from bisect_trt.diagnose.record import Record
    from bisect_trt.diagnose.reproduce.whole_model import WholeModel
    from bisect_trt.session.start import Session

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
    from bisect_trt.fix.write import check_free

    request, saved = request_from(arguments), None
    if request.model.suffix == ".json":
        request, saved = resume(request)
    check_free(arguments.output)
    result = conduct(request, arguments, functools.partial(_repair, arguments.output), saved)
    return _EXIT_STATUS[result.fix.status if result.fix else "unverified"]


def _repair(output: Path, model: WholeModel, session: Session, record: Record) -> None:
    from bisect_trt.fix.repair import repair

    if not is_stream(output):
        repair(behind_links(output), model, session, record)
        return
    (folder := session.scratch / "fixed").mkdir()
    repair(folder / "model.onnx", model, session, record)
    if (fix := record.findings().fix) is None or not fix.path:
        return
    summary = "A remedy works, but no model was written."
    record.set(fix=dataclasses.replace(fix, status="unverified", summary=summary, path=""))
    if len(list(folder.iterdir())) > 1:
        raise InconclusiveError(
            f"The weights need a file of their own, which {output} cannot take.",
            "Give -o the name of a new file.",
        )
    write_whole(output, Path(fix.path).read_bytes())
    record.set(fix=dataclasses.replace(fix, path=str(output)))
