"""A real candidate engine, in a worker process."""

from __future__ import annotations

import base64
import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bisect_trt import thresholds
from bisect_trt.core.experiment import EngineInfo, Experiment, Layer, Outcome, Status
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.complaints import is_cuda_error, is_out_of_memory, reason_first
from bisect_trt.engines.engine import Build
from bisect_trt.engines.host import HERE, Host
from bisect_trt.engines.process import Reply, Worker, read_tensors
from bisect_trt.engines.table import ENGINES
from bisect_trt.engines.worker import wire
from bisect_trt.errors import InconclusiveError, InstallError, first_line
from bisect_trt.graph.shape_inputs import could_be_shape
from bisect_trt.graph.types import dimensions

_STAGE_ERRORS = {
    "parse": Status.PARSE_ERROR,
    "build": Status.BUILD_ERROR,
    "start": Status.START_ERROR,
    "run": Status.RUN_ERROR,
}
_DISK_FULL = re.compile(r"No space left|Disk quota exceeded|not enough space on the disk")


class WorkerEngine:
    def __init__(
        self,
        name: str,
        python: str,
        scratch: Path,
        log: Path,
        budget: Budget,
        host: Host = HERE,
        device: int = 0,
    ) -> None:
        self._device = device
        self._name = name
        self._python = host.title(python)
        self._budget = budget
        self._info: EngineInfo | None = None
        self._share = 1.0
        self.peak = 0  # Bytes that its process has had at most.
        self._last_build: Build | None = None
        self._builds = 0  # By the process that is running now.
        adapter = f"bisect_trt.engines.worker.{ENGINES[name].adapter}"
        self._worker = Worker(python, adapter, scratch, log, host, engine=name, gpu=str(device))
        self._worker.send("describe")  # Starts up while the model loads.

    @property
    def info(self) -> EngineInfo:
        # Not a cached_property, whose lock every instance shares before Python 3.12.
        self._info = self._info or self._describe()
        return self._info

    def _describe(self) -> EngineInfo:
        reply = self._worker.wait(self._budget.deadline)
        if reply.result is None:
            self._budget.check_time()
            cause = first_line(reply.error or reply.died or "it did not answer in time")
            raise InstallError(
                f"{self._name} does not start under {self._python}: {cause}.",
                "Run `bisect-trt doctor` to see what to install.",
            )
        info = EngineInfo(self._name, **reply.result, device=self._device, kind=ENGINES[self._name])
        probed = info.float32_bits < thresholds.MOST_TRUSTED_BITS
        seconds = thresholds.REPEAT_SECONDS if info.gpu else 0.0
        return dataclasses.replace(info, probed=probed, repeat_seconds=seconds)

    def build(self, build: Build) -> Outcome:
        self._last_build = dataclasses.replace(build, load_plan=None, save_plan=None)
        self._builds += 1
        outcome = self._build(build)
        return self.build(build) if self._inherited_crash(outcome) else outcome

    def run(self, feeds: Mapping[str, np.ndarray], experiment: Experiment) -> Outcome:
        outcome = self._run(feeds, experiment)
        if self._inherited_crash(outcome) and self._last_build is not None:
            rebuilt = self.build(self._last_build)
            return rebuilt if rebuilt.failed else self.run(feeds, experiment)
        return outcome

    def close(self) -> None:
        self._worker.close()

    def _inherited_crash(self, outcome: Outcome) -> bool:
        """An earlier engine may have corrupted the process, so only a fresh one's crash counts."""
        cuda_failed = outcome.failed and is_cuda_error(outcome.message)
        inherited = (outcome.status is Status.CRASH or cuda_failed) and self._builds > 1
        if not self._worker.alive:
            self._builds = 0
        return inherited

    def _build(self, build: Build) -> Outcome:
        experiment = build.experiment
        self._share = build.share
        path = Path(self._worker.new_file())
        if build.file is None:
            path.write_bytes(build.model.SerializeToString())
        reply = self._call(
            "build",
            model=str(build.file or path),
            as_saved=build.file is not None,
            weights_folder=str(build.weights_folder),
            config=experiment.config.flat(),
            profiles=_profiles(build),
            precision_flag=build.precision_flag,
            float32_nodes=build.float32_nodes,
            unfused=experiment.unfused,
            fresh=experiment.build_repeat > 0,
            keeps_cache=experiment.keeps_cache or experiment.build_repeat > 0,
            build_only=experiment.build_only,
            parse_only=experiment.parse_only,
            engine_file=str(build.load_plan or experiment.engine_file),
            save_plan=str(build.save_plan or ""),
            timing_cache=str(build.timing_cache or ""),
        )
        path.unlink(missing_ok=True)
        if reply.result is None:
            return self._failure(reply)
        layers = tuple(
            Layer(**{**layer, "nodes": tuple(layer["nodes"]), "outputs": tuple(layer["outputs"])})
            for layer in reply.result.get("layers", ())
        )
        built = Outcome(Status.BUILT, layers=layers, types=reply.result.get("types", {}))
        if picks := reply.result.get("timing_cache"):
            built = dataclasses.replace(built, timing_cache=self._worker.new_file())
            Path(built.timing_cache).write_bytes(base64.b64decode(picks))
        return built

    def _run(self, feeds: Mapping[str, np.ndarray], experiment: Experiment) -> Outcome:
        reply = self._call(
            "run",
            feeds=wire.write(self._worker.new_file(), feeds),
            out=self._worker.new_file(),
            profile=experiment.profile,
            specialized=experiment.specialized,
            timed=experiment.timed,
            shares_gpu=experiment.shares_gpu,
            runs=experiment.runs,
            seconds=experiment.seconds,
            unfused_bytes=self._budget.memory.room,
            held=self._budget.memory.held,
            idle=self._budget.memory.idle,
        )
        if (result := reply.result) is None:
            return self._failure(reply)
        return Outcome(
            Status.RAN,
            read_tensors(result["tensors"]),
            unfused=read_tensors(result["unfused"]) if "unfused" in result else {},
            elsewhere=tuple(result.get("elsewhere", ())),
            latency=result.get("latency"),
            runs=result["runs"],
            others=tuple(read_tensors(result[key]) for key in result if key.startswith("other ")),
            counts=tuple(result["counts"]),
        )

    def _call(self, call: str, **arguments: Any) -> Reply:
        assert self.info  # The answer to the greeting comes first.
        deadline = functools.partial(self._budget.deadline, share=self._share)
        reply = self._worker.call(call, deadline, **arguments)
        self.peak = max(self.peak, reply.peak)
        return reply

    def _failure(self, reply: Reply) -> Outcome:
        stage, message = reply.stage, reply.error
        if _DISK_FULL.search(message):
            self._worker.stop()
            raise InconclusiveError(
                f"The disk that holds the scratch files is full: {first_line(message)}.",
                "Free some space, or point TMPDIR at a larger disk.",
            )
        if reply.timed_out:
            self._budget.check_time()
            seconds = self._budget.deadline(stage, self._share)
            status, message = Status.TIMEOUT, f"No answer after {seconds:g} s."
        elif reply.killed:
            status, message = Status.OUT_OF_MEMORY, "The worker was killed (SIGKILL)."
        elif reply.died:
            status, message = Status.CRASH, f"The engine's process died ({reply.died})."
        elif is_out_of_memory(message):
            status = Status.OUT_OF_MEMORY
        else:
            status = _STAGE_ERRORS[stage] if reply.refused else Status.HARNESS_ERROR
        if stage == "launch":
            status = Status.HARNESS_ERROR
        refused = status in (Status.PARSE_ERROR, Status.BUILD_ERROR, Status.START_ERROR)
        if not refused or is_cuda_error(message):
            self._worker.stop()  # Its CUDA context may be poisoned.
        return reason_first(Outcome(status, stage=stage, message=message, named_nodes=reply.nodes))


def _profiles(build: Build) -> list[dict[str, dict[str, Any]]]:
    """Every input's range in every profile. An input with no span is held at the size fed."""
    experiment = build.experiment
    profiles = []
    for spans in experiment.profiles or ({},):
        ranges = {}
        for value in (v for v in build.model.graph.input if v.name in experiment.feeds):
            fed, span = experiment.feeds[value.name], spans.get(value.name)
            values = [[int(item) for item in fed.flat] if could_be_shape(fed) else []] * 3
            ranges[value.name] = {
                "shapes": span.shapes if span else [fed.shape] * 3,
                "values": span.values if span and span.values else values,
                "dynamic": any(isinstance(dim, str) for dim in dimensions(value.type) or ()),
            }
        profiles.append(ranges)
    return profiles
