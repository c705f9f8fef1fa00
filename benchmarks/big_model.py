"""Localises a real ONNX Runtime fault in a large model, and measures memory and disk. Linux only.

python -m benchmarks.big_model [--gigabytes 3]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from bisect_trt.graph.weights import WeightFile
from fixtures import faults
from fixtures.builder import Builder

WIDTH = 4096


def write_model(folder, gigabytes):
    b, file, stored = Builder(), WeightFile(folder / "weights.bin"), []
    x = b.input("x", (1, 8, WIDTH))
    layers = max(round(gigabytes * 1e9 / (4 * WIDTH**2)), 2)
    for layer in range(layers):
        weight = b.rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
        stored.append(file.store(f"dense{layer}", weight))
        x = b.op("Add", x, b.op("Tanh", b.op("Mul", b.op("MatMul", x, f"dense{layer}"), 0.2)))
        if layer == layers * 2 // 3:
            x = faults.reversed_norm(b, x, WIDTH)
    model = b.model(x)
    model.graph.initializer.extend(stored)
    onnx.save(model, folder / "model.onnx")
    np.save(folder / "x.npy", b.random(1, 8, WIDTH).astype(np.float32))
    return file.path.stat().st_size


def resident_bytes(pid):
    """Of a process and its children. Mapped weights count in each process that read them."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = [
            c
            for task in Path(f"/proc/{pid}/task").iterdir()
            for c in (task / "children").read_text().split()
        ]
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident_bytes, children))


def folder_bytes(folder):
    try:
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    except OSError:
        return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=3)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = write_model(folder, parser.parse_args().gigabytes)
        (scratch := folder / "scratch").mkdir()
        flags = [
            "--input",
            "x.npy",
            "--candidate",
            "onnxruntime",
            "--json",
            "f.json",
            "--journal",
            "journal",
            "--bundle",
            "bundle",
        ]
        process = subprocess.Popen(
            [sys.executable, "-m", "bisect_trt", "run", "model.onnx", *flags],
            cwd=folder,
            env={**os.environ, "TMPDIR": str(scratch)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        memory = disk = 0
        while process.poll() is None:
            memory, disk = (
                max(memory, resident_bytes(process.pid)),
                max(disk, folder_bytes(scratch)),
            )
            time.sleep(0.02)
        found = json.loads((folder / "f.json").read_text())
        names = [node["name"] for finding in found["findings"] for node in finding["nodes"]]
        print(
            f"weights {size / 1e9:.2f} GB; exact: {names == faults.REVERSED_NORM}; {found['cost']}"
        )
        print(f"peak memory {memory / 1e9:.2f} GB ({memory / size:.2f} times the weights)")
        print(f"peak scratch {disk / 1e6:.1f} MB")
        print(*found["notes"], *found["warnings"], sep="\n")


if __name__ == "__main__":
    main()
