"""`bisect-trt fix`: diagnose a model, and write one that works."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_trt.cli.show import add_result_flags
from bisect_trt.destinations import behind_links, is_stream, write_whole
from bisect_trt.errors import InconclusiveError, InputError
from bisect_trt.options import add_problem_flags, request_from
from bisect_trt.scratch import remove_abandoned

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
        epilog="Exit status: 0 a model was written or none is needed, 1 no remedy works, "
        "2 bad usage or input, 3 no fix could be verified.",
        allow_abbrev=False,
    )
    add_problem_flags(parser, "the ONNX file, or the findings that `run` saved of it")
    add = add_result_flags(parser)
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a new ONNX file")
    add(
        "--allow-unverified",
        action="store_true",
        help="with no GPU, write a model that builds and equals the original on the reference",
    )
    add(
        "--split",
        action="store_true",
        help="if no remedy works, leave what the engine cannot take to ONNX Runtime",
    )
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt.cli.saved import resume
    from bisect_trt.cli.session import conduct
    from bisect_trt.fix.write import check_free, split_paths

    request, saved = request_from(arguments), None
    if request.build_only:
        raise InputError(
            "--build-only is not for `fix`, which runs a model to verify it.",
            "With no GPU, give --allow-unverified.",
        )
    if request.model.suffix == ".json":
        request, saved = resume(request)
    check_free(arguments.output)
    if not is_stream(arguments.output):
        remove_abandoned(behind_links(arguments.output).parent)
    if arguments.split and is_stream(arguments.output):
        raise InputError(
            f"A split is several files, which {arguments.output} cannot take.",
            "Give -o the name of a new file.",
        )
    for path in split_paths(behind_links(arguments.output)) if arguments.split else ():
        check_free(path)
    repair = functools.partial(_repair, arguments)
    fix = conduct(request, arguments, repair, saved, to_cure=True).fix
    return 0 if fix and fix.path else _EXIT_STATUS[fix.status if fix else "unverified"]


def _repair(
    arguments: argparse.Namespace, model: WholeModel, session: Session, record: Record
) -> None:
    from bisect_trt.fix.repair import repair

    output: Path = arguments.output
    allowed = arguments.allow_unverified, arguments.split
    if not is_stream(output):
        repair(behind_links(output), model, session, record, *allowed)
        return
    (folder := session.scratch / "fixed").mkdir()
    repair(folder / "model.onnx", model, session, record, *allowed)
    if (fix := record.findings().fix) is None or not fix.path:
        return
    summary = "A remedy works, but no model was written."
    record.set(fix=dataclasses.replace(fix, status="unverified", summary=summary, path=""))
    if len(list(folder.iterdir())) > 1:
        raise InconclusiveError(
            f"The fix has a second file, for weights or tactics, which {output} cannot take.",
            "Give -o the name of a new file.",
        )
    write_whole(output, Path(fix.path).read_bytes())
    record.set(fix=dataclasses.replace(fix, path=str(output)))
