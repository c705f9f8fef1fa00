"""Times the graphs that `benchmarks.conversion strip` wrote, with seeded values for their weights.

    python -m benchmarks.latency SMALL [--batch 64] [--models NAME ...]

A kernel's time hardly depends on the values, so no trained weight has to reach the GPU's host. All
engines are built side by side, and then timed one at a time as `fix` times them.
"""

import argparse
import contextlib
import math
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.conversion import STRIPPED, on_engine
from bisect_trt.graph.types import numpy_type
from bisect_trt.graph.weights import all_tensors

_ROUNDS = 3
_DEADLINE = 300  # Seconds, for the slowest build.


def filled(path, to):
    """No two weights are equal, since a builder would share them."""
    model, rng = onnx.load(path), np.random.default_rng(0)
    draws = rng.standard_normal(1 << 20, np.float32) * 0.02
    for tensor in all_tensors(model.graph):
        if tensor.doc_string == STRIPPED:
            values = np.resize(np.roll(draws, rng.integers(draws.size)), math.prod(tensor.dims))
            tensor.raw_data = values.astype(numpy_type(tensor.data_type)).tobytes()
    onnx.save(model, to)


def _time(path, arguments, built, turn, results):
    sample = np.load(path.with_name("input.npz"))
    feeds = {name: value.repeat(arguments.batch, axis=0) for name, value in sample.items()}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        try:
            filled(path, file := Path(folder, path.name))
            run = stack.enter_context(on_engine(file, arguments.candidate))
            if (outcome := run(feeds, specialized=True)).failed:
                print(f"{path}: {outcome.message[:300]}", flush=True)
        finally:
            built.wait(_DEADLINE)
        for _ in range(0 if outcome.failed else _ROUNDS):
            with turn:
                latency = run(feeds, specialized=True, timed=True).latency
            results.append((path.parent.name, path.stem, latency))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", help="default: all in the folder")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--candidate")
    arguments = parser.parse_args()
    names = arguments.models or sorted(path.name for path in arguments.folder.iterdir())
    paths = [path for name in names for path in sorted((arguments.folder / name).glob("*.onnx"))]
    with multiprocessing.Manager() as manager:
        shared = arguments, manager.Barrier(len(paths)), manager.Lock(), manager.list()
        jobs = [multiprocessing.Process(target=_time, args=(path, *shared)) for path in paths]
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
        results = list(shared[-1])
    for name in names:
        times = {}
        for model, variant, latency in sorted(each for each in results if each[2]):
            if model == name:
                times.setdefault(variant, []).append(1e3 * latency)
        said = (f"{v} {np.median(t):.3f} ({min(t):.3f} to {max(t):.3f})" for v, t in times.items())
        print(f"{name}, batch {arguments.batch}, ms: {', '.join(said)}")


if __name__ == "__main__":
    main()
