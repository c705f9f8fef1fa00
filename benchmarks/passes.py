"""The CPU time and memory of the reference's passes over the decoder. It needs no engine.

python -m benchmarks.passes [LAYERS ...]
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks.decoder import Sizes, write_decoder
from bisect_trt.core.experiment import Experiment
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.engines.worker import heap
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Question

TENSORRTS_BITS = 10
QUESTIONS = (Question(ranges=True), Question(narrow=True), Question(rounded_runs=2))


def measure(folder):
    """Nothing is remembered from one pass to the next, so each costs what a first one does."""
    heap.Heap()
    graph = Graph(onnx.load(folder / "model.onnx", load_external_data=False), folder)
    reference, cells = Interpreter(graph, Kernels(), TENSORRTS_BITS), []
    everything, feeds = frozenset(range(len(graph.nodes))), dict(np.load(folder / "input.npz"))
    for question in QUESTIONS:
        start = time.process_time()
        assert reference(Experiment(everything, graph.outputs, feeds), question).tensors
        cells.append(f"{time.process_time() - start:.1f} s")
    return [*cells, f"{heap.peak() / 1e9:.2f} GB"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, nargs="*", default=[4, 16, 48])
    print("| Layers | Weights | Right values | Held to FP16 | With two rounded runs | Memory |")
    for layers in parser.parse_args().layers:
        with tempfile.TemporaryDirectory() as name:
            write_decoder(folder := Path(name, "decoder"), Sizes(layers), overflows=False)
            size = (folder / "model.onnx.data").stat().st_size
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                cells = fresh.apply(measure, (folder,))
        print(f"| {layers} | {size / 1e9:.1f} GB | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
