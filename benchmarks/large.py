"""Measures `run` and `fix` on a decoder of up to billions of parameters, against the floor.

    python -m benchmarks.large [--layers 16] [--growth 4 48] [--models FOLDER] [--seconds 600]

The floor is one plain build and run on the engine, and then one pass of ONNX Runtime on the CPU
with its optimiser off. `--growth` repeats the healthy run at other depths. Linux only.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.big_model import resident_bytes
from benchmarks.decoder import Sizes, write_decoder
from benchmarks.timeline import by_stage

ROOT = Path(__file__).parent.parent
ON_TENSORRT = """
import os, sys, numpy
os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(sys.argv[1] == "tensorrt-rtx"))
sys.modules["torch"] = None
from polygraphy.backend import trt
with trt.TrtRunner(trt.engine_from_network(trt.network_from_onnx_path("model.onnx"))) as runner:
    runner.infer(dict(numpy.load("input.npz")))
"""
ON_THE_CPU = """
import sys, numpy, onnxruntime as ort
options = ort.SessionOptions()
if sys.argv[1] == "reference":
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
session = ort.InferenceSession("model.onnx", options, ["CPUExecutionProvider"])
session.run(None, dict(numpy.load("input.npz")))
"""


@dataclass(frozen=True)
class Usage:
    seconds: float
    memory: int  # The peak of the resident pages of all its processes.
    status: int


@dataclass(frozen=True)
class Job:
    command: str
    layers: int
    model: str  # "healthy" or "overflow".

    @property
    def name(self):
        return f"{self.command}-{self.model}-{self.layers}"


class Benchmark:
    def __init__(self, arguments, folder):
        self.arguments, self.folder = arguments, folder
        self.deadline = time.monotonic() + arguments.seconds
        self.results = arguments.keep or folder
        self.results.mkdir(parents=True, exist_ok=True)

    def model_of(self, job):
        return (self.arguments.models or self.folder) / f"{job.model}-{job.layers}"

    def write_model(self, job):
        sizes = Sizes(job.layers, self.arguments.width, self.arguments.vocabulary)
        if not self.model_of(job).exists():
            write_decoder(self.model_of(job), sizes, overflows=job.model == "overflow")

    def floor(self, job):
        engine, python = self.arguments.candidate, self.arguments.python
        script = ON_THE_CPU if engine == "onnxruntime" else ON_TENSORRT
        plain = self.measure("floor-engine", job, [python, "-c", script, engine])
        exact = self.measure(
            "floor-reference", job, [sys.executable, "-c", ON_THE_CPU, "reference"]
        )
        print(f"floor: the engine {shown(plain)}, and the reference {shown(exact)}", flush=True)
        return Usage(plain.seconds + exact.seconds, max(plain.memory, exact.memory), 0)

    def run(self, job):
        (own := self.folder / job.name).mkdir()
        line = [sys.executable, "-m", "benchmarks.timeline", self.results / f"{job.name}.timeline"]
        line += [job.command, "model.onnx", "--input", "input.npz", "--journal", own / "journal"]
        line += ["--candidate", self.arguments.candidate, "--python", self.arguments.python]
        line += ["--json", self.results / f"{job.name}.json"]
        if job.command == "fix":
            line += ["-o", own / "fixed.onnx"]
        usage = self.measure(job.name, job, line)
        shutil.rmtree(own, ignore_errors=True)
        return usage

    def measure(self, name, job, line):
        """Stops it at the deadline. Its workers end with it."""
        start, peak = time.monotonic(), 0
        path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        with open(self.results / f"{name}.log", "w") as log:
            process = subprocess.Popen(
                line,
                cwd=self.model_of(job),
                env={**os.environ, "PYTHONPATH": path, "TMPDIR": str(self.folder)},
                stdout=log,
                stderr=log,
            )
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            if time.monotonic() > self.deadline:
                process.kill()
            time.sleep(0.05)
        return Usage(time.monotonic() - start, peak, process.returncode)

    def tell(self, job, usage, floor):
        lines = [f"{job.name}: {shown(usage)}"]
        if job.layers == self.arguments.layers:
            times, more = usage.seconds / floor.seconds, usage.memory / max(floor.memory, 1)
            lines[0] += f"; {times:.1f} times the floor's time, and {more:.2f} times its memory"
        with contextlib.suppress(OSError, ValueError):  # It may have been stopped before these.
            found = json.loads((self.results / f"{job.name}.json").read_text())
            lines.append(f"{found['verdict']}: {found['summary']} {found['cost']['builds']} builds")
            if fix := found.get("fix"):
                lines.append(
                    f"{fix['status']}: {'; '.join(fix['changes']) or fix['summary']}"[:200]
                )
        with contextlib.suppress(OSError, ValueError):
            lines += by_stage(self.results / f"{job.name}.timeline", usage.seconds)
        print("\n    ".join(lines), flush=True)


def shown(usage):
    ended = "stopped" if usage.status == -signal.SIGKILL else f"exit status {usage.status}"
    return f"{usage.seconds:.1f} s, {usage.memory / 1e9:.2f} GB ({ended})"


def _folder(name):
    return Path(name).absolute()


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=Sizes.layers)
    parser.add_argument("--width", type=int, default=Sizes.width, help="a multiple of 256")
    parser.add_argument("--vocabulary", type=int, default=Sizes.vocabulary)
    parser.add_argument("--growth", type=int, nargs="*", default=[], metavar="LAYERS")
    parser.add_argument("--candidate", default="tensorrt-rtx")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--seconds", type=float, default=3600, help="for everything together")
    parser.add_argument("--keep", type=_folder, help="for the logs")
    parser.add_argument("--models", type=_folder, help="to keep the models in, for another time")
    return parser.parse_args()


def main():
    arguments = parse()
    healthy, overflow = (Job("run", arguments.layers, model) for model in ("healthy", "overflow"))
    jobs = [healthy, overflow, replace(overflow, command="fix")]
    jobs += [replace(healthy, layers=n) for n in arguments.growth if n != arguments.layers]
    with tempfile.TemporaryDirectory() as folder:
        benchmark, start = Benchmark(arguments, Path(folder)), time.monotonic()
        with ThreadPoolExecutor() as threads:
            list(threads.map(benchmark.write_model, (job for job in jobs if job.command == "run")))
        print(f"The models took {time.monotonic() - start:.1f} s to write.", flush=True)
        floor = benchmark.floor(healthy)
        for job in jobs:
            benchmark.tell(job, benchmark.run(job), floor)


if __name__ == "__main__":
    main()
