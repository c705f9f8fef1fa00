"""`bisect-trt fix`: diagnose a model, and write one that works."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from bisect_trt.cli.help import add_command
from bisect_trt.cli.show import add_result_flags
from bisect_trt.core.options import add_problem_flags, at_least, request_from
from bisect_trt.errors import InconclusiveError, InputError
from bisect_trt.system.destinations import behind_links, is_stream, write_whole
from bisect_trt.system.scratch import remove_abandoned

if TYPE_CHECKING:
    from bisect_trt.diagnose.record import Record
    from bisect_trt.diagnose.reproduce.whole_model import WholeModel
    from bisect_trt.session.start import Session

_EXIT_STATUS = {"fixed": 0, "not needed": 0, "not fixed": 1, "unverified": 3}
_EXAMPLES = {
    "Convert an FP32 model to FP16, safely": "fix model.onnx --input samples/ --fp16 -o safe.onnx",
    "The same, within 1% of the FP32 outputs": (
        "fix model.onnx -i samples/ --fp16 --max-error 0.01 -o safe.onnx"
    ),
    "The same with no GPU, checked only in simulation": (
        "fix model.onnx -i samples/ --fp16 --allow-unverified -o safe.onnx"
    ),
    "Avoid the fault that `run` has found": "fix model.findings.json -o fixed.onnx",
}


def register(commands: argparse._SubParsersAction) -> None:
    parser = add_command(
        commands,
        "fix",
        usage="MODEL [--input FILE] -o FILE [flags]",
        summary="write a model that works: safe in FP16, or with the fault avoided",
        description="Finds what is wrong as `run` does, and changes the model to avoid it. The new "
        "model is written only once it has been built and checked against the original. Give it "
        "real inputs, and several if you can: they decide what is safe in FP16.",
        examples=_EXAMPLES,
        exit_status="0 a model was written or none is needed, 1 no remedy works, "
        "2 bad usage or input, 3 no fix could be verified.",
    )
    model = "the ONNX file, or the findings that `run` saved of it"
    add_problem_flags(parser, model, unlisted=["build_only"])
    add = add_result_flags(parser)
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the ONNX file to write. It must not exist yet",
    )
    add(
        "--allow-unverified",
        action="store_true",
        help="with no GPU, write the model anyway, if it builds and matches the original on the "
        "reference",
    )
    add(
        "--split",
        action="store_true",
        help="if nothing else works, split the model, and leave the nodes that TensorRT cannot "
        "take to ONNX Runtime",
    )
    add(
        "--pad-nms",
        type=at_least(1),
        metavar="ROWS",
        help="if nothing else works, pad the results of NonMaxSuppression to this many rows, and "
        "add their count as an output, so that the model fits in one engine",
    )
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt.cli.saved import resume
    from bisect_trt.cli.session import conduct
    from bisect_trt.fix.split.files import paths_in_the_way
    from bisect_trt.fix.write import check_free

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
    if arguments.split:
        for path in paths_in_the_way(behind_links(arguments.output)):
            check_free(path)
    repair = functools.partial(_repair, arguments)
    fix = conduct(request, arguments, repair, saved, to_cure=True).fix
    if fix is None:
        return _EXIT_STATUS["unverified"]
    return 0 if fix.path else _EXIT_STATUS[fix.status]


def _repair(
    arguments: argparse.Namespace, model: WholeModel, session: Session, record: Record
) -> None:
    from bisect_trt.fix.repair import repair

    output: Path = arguments.output
    repair_to = functools.partial(
        repair,
        model=model,
        session=session,
        record=record,
        allow_unverified=arguments.allow_unverified,
        split=arguments.split,
        nms_rows=arguments.pad_nms,
    )
    if not is_stream(output):
        repair_to(behind_links(output))
        return
    folder = session.scratch / "fixed"
    folder.mkdir()
    repair_to(folder / "model.onnx")
    if (fix := record.findings().fix) is None or not fix.path:
        return
    # This stands if the copy to the stream fails.
    summary = "A remedy works, but no model was written."
    record.set(fix=dataclasses.replace(fix, status="unverified", summary=summary, path=""))
    if len(list(folder.iterdir())) > 1:
        raise InconclusiveError(
            f"The fix has a second file, for weights or tactics, which {output} cannot take.",
            "Give -o the name of a new file.",
        )
    write_whole(output, Path(fix.path).read_bytes())
    record.set(fix=dataclasses.replace(fix, path=str(output)))
