"""Times the graphs that `benchmarks.conversion strip` wrote, with seeded values for their weights.

    python -m benchmarks.latency SMALL [--batch 64] [--models NAME ...]

A kernel's time hardly depends on the values, so no trained weight has to reach the GPU's host. Each
model's engines are built in one process, and take turns there while the GPU does nothing else.
"""

import argparse
import contextlib
import functools
import math
from pathlib import Path

import numpy as np
import onnx

from benchmarks import steady
from benchmarks.conversion import STRIPPED
from bisect_trt.graph.types import numpy_type
from bisect_trt.graph.weights import all_tensors


def filled(path):
    """No two weights are equal, since a builder would share them."""
    model, rng = onnx.load(path), np.random.default_rng(0)
    draws = rng.standard_normal(1 << 20, np.float32) * 0.02
    for tensor in all_tensors(model.graph):
        if tensor.doc_string == STRIPPED:
            values = np.resize(np.roll(draws, rng.integers(draws.size)), math.prod(tensor.dims))
            tensor.raw_data = values.astype(numpy_type(tensor.data_type)).tobytes()
    return model


def timed(paths, batch, alone):
    sample = np.load(paths[0].with_name("input.npz"))
    feeds = {name: value.repeat(batch, axis=0) for name, value in sample.items()}
    with contextlib.ExitStack() as stack:
        engines = (steady.engine_of(filled(path), feeds) for path in paths)
        runners = [stack.enter_context(engine) for engine in engines]
        for runner in runners:
            runner.infer(feeds, check_inputs=False)
        with alone:
            return {
                how.__name__: dict(zip(paths, steady.latencies_of(runners, how), strict=True))
                for how in (steady.launched, steady.replayed)
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", help="default: all in the folder")
    parser.add_argument("--batch", type=int, default=64)
    arguments = parser.parse_args()
    names = arguments.models or sorted(path.name for path in arguments.folder.iterdir())
    jobs = {
        name: functools.partial(
            timed, sorted((arguments.folder / name).glob("*.onnx")), arguments.batch
        )
        for name in names
    }
    for name, ways in steady.side_by_side(jobs).items():
        for how, latencies in ways.items():
            said = ", ".join(f"{path.stem} {latency:.3f}" for path, latency in latencies.items())
            print(f"{name}, batch {arguments.batch}, {how}, ms: {said}")


if __name__ == "__main__":
    main()
