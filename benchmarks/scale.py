"""How the product's own time grows with the model, and how soon `--help` answers.

    python -m benchmarks.scale [NODES ...]

The engine is simulated. Own time is all but the candidate's and the reference's.
"""

import contextlib
import statistics
import subprocess
import sys
import time
from unittest import mock

import numpy as np

from benchmarks.simulation.engine import SimulatedEngine
from benchmarks.simulation.harness import simulate
from benchmarks.simulation.networks import Network
from benchmarks.simulation.rules import Rule
from bisect_trt.diagnose.explain.pictures import illustrate
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.trial.expected import Expected


def measure(size):
    # Only every fiftieth node rounds, so that the noise stays below the fault at any depth.
    network = Network(np.random.default_rng(0), [[-1]])
    for index in range(1, size):
        network.add([index - 1], None if index % 50 == 0 else "Neg")
    model, culprit = network.model([size - 1]), f"n{size * 2 // 3}"
    in_engines = []

    def timed(method):
        def call(*arguments):
            start = time.perf_counter()
            result = method(*arguments)
            in_engines.append(time.perf_counter() - start)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (SimulatedEngine, "build"),
            (SimulatedEngine, "run"),
            (Interpreter, "__call__"),
        ):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        # In one process, work that overlaps would be counted twice.
        stack.enter_context(
            mock.patch.object(Expected, "meanwhile", lambda *_, **__: contextlib.nullcontext())
        )
        start = time.perf_counter()
        found = simulate(
            model,
            {"x": network.input},
            SimulatedEngine([Rule(culprit)]),
            afterwards=lambda _, __, record: illustrate(record, thorough=False),
        )
        own = time.perf_counter() - start - sum(in_engines)
    exact = [[node.name for node in each.nodes] for each in found.findings] == [[culprit]]
    answer = "exact" if exact else "NOT EXACT"
    print(f"| {size:,} | {answer} | {found.cost.builds} | {own:.2f} | {1e3 * own / size:.2f} |")


def help_seconds():
    def once():
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "bisect_trt", "--help"], capture_output=True, check=True
        )
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(9))


if __name__ == "__main__":
    print("| Nodes | Answer | Builds | Own seconds | Own ms a node |")
    for nodes in map(int, sys.argv[1:] or (5000, 50000)):
        measure(nodes)
    print(f"--help: {help_seconds():.3f} s")
