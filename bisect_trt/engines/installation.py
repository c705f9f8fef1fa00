"""What an interpreter has of NVIDIA's software, and what follows from it for a run."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bisect_trt.core.experiment import EngineInfo
from bisect_trt.core.options import flag_of
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.host import HERE, Host
from bisect_trt.engines.process import Worker
from bisect_trt.errors import first_line
from bisect_trt.system.scratch import scratch_folder


@dataclass(frozen=True)
class Installation:
    """The GPU, driver and CUDA libraries, as the candidate's interpreter sees them."""

    gpu: str = ""
    cannot_run: str = ""
    driver: str = ""  # The latest CUDA that it supports, such as "CUDA 12.4".
    driver_release: str = ""
    runtime: str = ""
    built_for: Mapping[str, Sequence[int]] = field(default_factory=dict)  # From wheels' names.

    def describe_gpu(self) -> str:
        driver = f"driver {self.driver_release}" if self.driver_release else "a driver"
        return f"{self.gpu}, with {driver} for {self.driver}"

    def describe_cuda(self, engine: str) -> str:
        built = "".join(f"its wheel is for CUDA {n}; " for n in self.built_for.get(engine, ()))
        return f"{built}the runtime library is {self.runtime or 'missing'}"

    def trouble_with_cuda(self, engine: str) -> str:
        """Within one major version, an older driver runs a newer CUDA. Across them it does not."""
        majors, newest = self.built_for.get(engine, ()), _major(self.driver)
        if len(majors) > 1:
            return "The wheels for two versions of CUDA overwrite each other. Keep one."
        if newest and majors and majors[0] > newest:
            return (
                f"The driver supports only {self.driver}. "
                f"Install {engine}-cu{newest} in its place, or a newer driver."
            )
        wheel = f"`pip install nvidia-cuda-runtime-cu{min(newest or 12, 12)}`"
        if newest and _major(self.runtime) > newest:
            return f"The driver supports only {self.driver}. Put an older runtime first: {wheel}."
        if self.gpu and not self.runtime:
            return f"Put the folder of libcudart on LD_LIBRARY_PATH, or run {wheel}."
        return ""


def installation_of(python: str, host: Host = HERE) -> Installation:
    with scratch_folder() as scratch:
        adapter = "bisect_trt.engines.worker.inventory"
        worker = Worker(python, adapter, scratch, scratch / "log", host)
        try:
            reply = worker.call("describe", Budget().deadline)
        finally:
            worker.close()
    if reply.result is None:
        cause = first_line(reply.error or reply.died or "no answer")
        return Installation(cannot_run=f"{host.title(python)} could not ask the driver ({cause})")
    return Installation(**reply.result)


def consequences(engine: EngineInfo) -> str:
    """How a run goes on this TensorRT, where versions differ."""
    lacked = " or ".join(map(flag_of, engine.lacks))
    sentences = {
        "--fp16 is a builder flag.": engine.precision_flags,
        "It is always strongly typed, so --fp16 converts the model.": not engine.precision_flags,
        f"It has no {lacked}.": lacked,
        "It picks kernels by timing them, so builds share a timing cache and go one at a time.": (
            not engine.repeatable_builds
        ),
        "It shows no unfused tensors, so a search starts with marks.": not engine.shows_unfused,
        "bisect-trt's tests cover classic TensorRT only through a stand-in, so confirm yours with "
        "`bisect-trt doctor --self-test`.": not engine.kind.run_for_real,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)


def _major(cuda: str) -> int:
    found = re.fullmatch(r"CUDA (\d+)\.\d+", cuda)
    return int(found[1]) if found else 0
