"""Measures memory and scratch disk on models whose tensors are large. Linux only.

python -m benchmarks.memory [MODEL ...] [--batch N] [-- FLAGS FOR bisect-trt]

Memory is the sum of the resident pages of the command and its workers, sampled every 10 ms. Pages
of mapped files count, once in each process that has them. Scratch is every file under TMPDIR,
those that are deleted but still open too. It is memory as well if TMPDIR is a tmpfs.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from fixtures import faults
from fixtures.builder import Builder

CHANNELS, SIDE = 3, 512


def chain(b, x, fault):
    """25 nodes in a row, most of them elementwise."""

    def layers(x):
        for activation in ("Tanh", "Softplus"):
            scaled = b.op("Mul", x, 1 + b.random(CHANNELS, 1, 1, scale=0.1))
            x = b.op("Sub", b.op(activation, b.op("Add", scaled, b.random(SIDE, scale=0.1))), 0.3)
        return x

    return layers(fault(b, layers(x), SIDE))


def residual(b, x, fault):
    """26 nodes: residual blocks of convolutions, and two skips across the fault."""
    early = b.conv_blocks(x, CHANNELS, 1)
    late = b.conv_blocks(early, CHANNELS, 2)
    deep = b.conv_blocks(fault(b, late, SIDE), CHANNELS, 2)
    return b.op("Add", b.op("Add", deep, late), early)


def deep(b, x, fault):
    """609 nodes. Its tensors are small, so it shows what the usual model pays for a limit."""

    def blocks(x, count):
        for _ in range(count):
            x = b.op("Add", x, b.op("Mul", b.op("Tanh", x), b.random(SIDE, scale=0.03)))
        return x

    return blocks(fault(b, blocks(x, 130), SIDE), 70)


def sound_norm(b, x, width):
    y = faults.reversed_norm(b, x, width)
    next(node for node in b.nodes if node.name == "centre").input.reverse()
    return y


# Each with its batch. One of 32 makes a tensor 100 MB.
MODELS = {
    "chain": (chain, faults.reversed_norm, 32),
    "healthy-chain": (chain, sound_norm, 32),
    "residual": (residual, faults.reversed_norm, 32),
    "healthy-residual": (residual, sound_norm, 32),
    "deep": (deep, faults.reversed_norm, 1),
}


def write_model(name, batch, folder):
    """Gives the bytes of its largest tensor."""
    (shape, fault, usual), b = MODELS[name], Builder()
    x = b.rng.standard_normal((batch or usual, CHANNELS, SIDE, SIDE), np.float32)
    onnx.save(b.model(shape(b, b.input("x", x.shape), fault)), folder / "model.onnx")
    np.save(folder / "x.npy", x)
    return x.nbytes


@dataclass
class Peaks:
    memory: int = 0
    scratch: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0  # Of all processes. It says more than `seconds` on a busy machine.


def watch(process, scratch):
    peaks, start, ticks, family, turn = Peaks(), time.monotonic(), {}, [], 0
    while process.poll() is None:
        if turn % 10 == 0:  # These take longer to read.
            family = family_of(process.pid)
            peaks.scratch = max(peaks.scratch, scratch_bytes(scratch, family))
        states = {pid: fields for pid in family if (fields := state_of(pid))}
        ticks.update((pid, int(each[11]) + int(each[12])) for pid, each in states.items())
        pages = sum(int(each[21]) for each in states.values())
        peaks.memory, turn = max(peaks.memory, pages * os.sysconf("SC_PAGE_SIZE")), turn + 1
        time.sleep(0.01)
    peaks.seconds = time.monotonic() - start
    peaks.cpu_seconds = sum(ticks.values()) / os.sysconf("SC_CLK_TCK")
    return peaks


def family_of(pid):
    with contextlib.suppress(OSError):
        lists = [(task / "children").read_text() for task in Path(f"/proc/{pid}/task").iterdir()]
        return [pid, *(each for child in " ".join(lists).split() for each in family_of(child))]
    return [pid]


def state_of(pid):
    """The fields of /proc/PID/stat, from the third on."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return []


def scratch_bytes(folder, family):
    paths, sizes = [Path(root, n) for root, _, names in os.walk(folder) for n in names], {}
    for pid in family:
        with contextlib.suppress(OSError):
            paths += Path(f"/proc/{pid}/fd").iterdir()
    for path in paths:
        with contextlib.suppress(OSError):
            if Path(os.path.realpath(path)).is_relative_to(folder):
                status = path.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def measure(name, batch, flags):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        largest = write_model(name, batch, folder)
        (scratch := folder / "scratch").mkdir()
        run = "run model.onnx --input x.npy --candidate onnxruntime --json f.json --journal journal"
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "bisect_trt", *run.split(), *flags],
                cwd=folder,
                env={**os.environ, "TMPDIR": str(scratch)},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            peaks = watch(process, scratch)
        if process.returncode not in (0, 1):
            sys.exit((folder / "log").read_text())
        found = json.loads((folder / "f.json").read_text())
    named = [node["name"] for each in found["findings"] for node in each["nodes"]]
    planted = faults.REVERSED_NORM if MODELS[name][1] is faults.reversed_norm else []
    exact = named == planted and all(each["proven"] for each in found["findings"])
    print(
        f"| {name} | {found['verdict']}{'' if exact else ', NOT EXACT'} "
        f"| {peaks.memory / 1e9:.2f} GB | {peaks.memory / largest:.1f} "
        f"| {peaks.scratch / 1e9:.1f} GB | {found['cost']['builds']} "
        f"| {peaks.seconds:.0f} s | {peaks.cpu_seconds:.0f} s |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" or ".join(MODELS))
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:split])
    print("| Model | Verdict | Memory | In tensors | Scratch | Builds | Time | CPU time |")
    print("| --- " * 8 + "|")
    for name in arguments.models or MODELS:
        measure(name, arguments.batch, words[split + 1 :])


if __name__ == "__main__":
    main()
