"""`bisect-trt run`: diagnose a model."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from bisect_trt.cli.help import add_command
from bisect_trt.cli.show import add_result_flags
from bisect_trt.core.options import add_problem_flags, request_from

_EXAMPLES = {
    "Check a model on a real input": "run model.onnx --input sample.npy",
    "Find what gives NaN or drift in FP16": "run model.onnx --input samples/ --fp16",
    "Build as your own trtexec command does": (
        'run model.onnx -i sample.npy --trtexec "trtexec --fp16 --noTF32"'
    ),
    "With no GPU, check that TensorRT-RTX builds it": "run model.onnx --build-only",
}


def register(commands: argparse._SubParsersAction) -> None:
    parser = add_command(
        commands,
        "run",
        usage="MODEL [--input FILE] [flags]",
        summary="check a model, and find the node at which it goes wrong",
        description="Builds the model with TensorRT, and compares its outputs with those of the "
        "reference, which is ONNX Runtime with its optimiser off. If they differ by more than "
        "rounding, or if the model does not build, it names the nodes at fault.",
        examples=_EXAMPLES,
        exit_status="0 the engine agrees with the reference (with --build-only, the model builds), "
        "1 a fault was found, 2 bad usage or input, 3 nothing could be shown either way, or this "
        "machine lacks something.",
    )
    add_problem_flags(parser)
    add = add_result_flags(parser)
    add(
        "--bundle",
        type=Path,
        metavar="DIR",
        help="write a bug report to this new folder: a minimal model, and a script to run it",
    )
    add(
        "--anonymize",
        action="store_true",
        help="keep your names, weights and inputs out of the --bundle, as far as the fault allows",
    )
    parser.set_defaults(execute=execute)


def execute(arguments: argparse.Namespace) -> int:
    from bisect_trt.bundle.write import check_bundle_folder, check_outside, write_bundles
    from bisect_trt.cli.session import conduct

    check_bundle_folder(arguments.bundle, anonymous=arguments.anonymize)
    if arguments.anonymize:
        # Without --json, the findings go into the current folder.
        outputs = {"--json": arguments.json or Path("findings.json"), "--html": arguments.html}
        outputs["--journal"] = arguments.journal
        check_outside(arguments.bundle, {flag: path for flag, path in outputs.items() if path})
    bundle = functools.partial(write_bundles, arguments.bundle, anonymous=arguments.anonymize)
    result = conduct(request_from(arguments), arguments, bundle if arguments.bundle else None)
    return result.exit_status
