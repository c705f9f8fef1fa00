"""Checks each part that a run needs, by running a tiny model on it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bisect_trt.core.experiment import Status
from bisect_trt.core.options import Request
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reproduce.canary import check_engine_works
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.discovery import INSTALL_TENSORRT, packages_of, tensorrt_flavours
from bisect_trt.engines.installation import consequences, installation_of
from bisect_trt.engines.via.host import reach
from bisect_trt.errors import BisectError, InstallError
from bisect_trt.session.start import start_sessions
from bisect_trt.system.scratch import scratch_folder

_TINY_MODEL_SECONDS = 120.0


@dataclass(frozen=True)
class Checkup:
    subject: str
    passed: bool
    detail: str
    optional: bool = False


def checkup(python: str | None, via: str = "") -> Iterator[Checkup]:
    with reach(via, [python] if python else []) as host:
        python = python or host.python
        theirs, ours = packages_of(python, host), packages_of(sys.executable)
        found = installation_of(python, host)
    if found.gpu:
        yield Checkup("GPU", passed=True, detail=found.describe_gpu())
    else:
        advice = "Install the driver, or start the container with `--gpus all`."
        yield Checkup("GPU", passed=False, detail=f"{found.cannot_run}. {advice}")

    runtimes = [
        f"{name} {ours[name]}" for name in ("onnxruntime", "onnxruntime-gpu") if name in ours
    ]
    if len(runtimes) > 1:
        yield Checkup(
            "ONNX Runtime packages",
            passed=False,
            detail=f"{' and '.join(runtimes)} overwrite each other's files. Run "
            "`pip uninstall -y onnxruntime onnxruntime-gpu`, then install one of them.",
        )
    else:
        yield Checkup(
            "ONNX Runtime packages",
            bool(runtimes),
            runtimes[0] if runtimes else "none. Run `pip install onnxruntime`.",
        )
    yield _try("ONNX Runtime on the CPU", "onnxruntime", sys.executable)
    yield _try("ONNX Runtime on CUDA", "onnxruntime", sys.executable, reference="cuda")

    flavours = tensorrt_flavours(theirs)
    if not flavours:
        yield Checkup(
            "TensorRT",
            passed=False,
            detail=f"not found under {host.title(python)}. {INSTALL_TENSORRT}",
        )
    for name in flavours:
        trouble = found.trouble_with_cuda(name)
        detail = f"{found.describe_cuda(name)}. {trouble}".strip()
        yield Checkup(f"CUDA for {name}", not trouble, detail)
        yield _try(name, name, python, via=via)


def _try(
    subject: str, candidate: str, python: str, reference: str = "cpu", via: str = ""
) -> Checkup:
    record, optional = Record(Budget(build_timeout=_TINY_MODEL_SECONDS)), reference == "cuda"
    asked = Request(Path(), candidate=candidate, reference=reference, python=[python], workers=1)
    try:
        with scratch_folder() as scratch, contextlib.ExitStack() as stack:
            (session,) = start_sessions(
                replace(asked, via=via, no_journal=True), record, scratch, stack
            )
            status, info = check_engine_works(session.context, record), session.engine
    except BisectError as error:
        if optional:
            advice = "Only --reference cuda needs it: `pip install 'onnxruntime-gpu[cuda,cudnn]'`."
            return Checkup(subject, passed=False, detail=f"not usable. {advice}", optional=optional)
        advice = "" if isinstance(error, InstallError) else error.next_step
        return Checkup(
            subject, passed=False, detail=f"{error.problem} {advice or 'Install it again.'}"
        )
    if status is Status.BUILT:
        return Checkup(
            subject,
            passed=False,
            detail=f"{info.version} parses and builds, but running needs a GPU.",
        )
    follows = f". {consequences(info)}" if info.kind.module else ""
    return Checkup(
        subject,
        passed=True,
        detail=f"{info.version} runs a tiny model correctly{follows}",
        optional=optional,
    )
