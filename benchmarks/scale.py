"""Whole builds and the product's own time as the model grows, and how soon `--help` answers.

    python -m benchmarks.scale [NODES ...]

The engine is simulated. Own time is all but the candidate's and the reference's.
"""

import contextlib
import itertools
import statistics
import subprocess
import sys
import time
from unittest import mock

import numpy as np

from bisect_trt.diagnose.explain.pictures import illustrate
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.trial.expected import Expected
from tests.simulation.engine import SimulatedEngine
from tests.simulation.harness import simulate, whole_builds
from tests.simulation.networks import Network
from tests.simulation.rules import Rule


def measure(size, hidden=False, place=2 / 3):
    # Only every fiftieth node rounds, so that the noise stays below the fault at any depth.
    network = Network(np.random.default_rng(0), [[-1]])
    for index in range(1, size):
        network.add([index - 1], None if index % 50 == 0 else "Neg")
    model, last = network.model([size - 1]), int(size * place)
    culprits = tuple(f"n{index}" for index in range(last - 2 * hidden, last + 1))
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
            SimulatedEngine([Rule(culprits[-1], fused=culprits)]),
            afterwards=lambda _, __, record: illustrate(record, thorough=False),
        )
        own = time.perf_counter() - start - sum(in_engines)
    named = [(each.proven, tuple(node.name for node in each.nodes)) for each in found.findings]
    answer = "exact" if named == [(True, culprits)] else "NOT EXACT"
    fault = f"{'hidden' if hidden else 'plain'}, at {place:.0%}"
    cost = f"{found.cost.builds} | {whole_builds(found):.2f} | {own:.2f}"
    print(f"| {size:,} | {fault} | {answer} | {cost} |", flush=True)


def help_seconds():
    def once():
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "bisect_trt", "--help"], capture_output=True, check=True
        )
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(9))


if __name__ == "__main__":
    print("| Nodes | Fault | Answer | Builds | Whole builds | Own seconds |")
    smallest, *larger = map(int, sys.argv[1:] or (5000, 50000))
    for hides, where in itertools.product((False, True), (0.01, 0.26, 0.5, 2 / 3, 0.99)):
        measure(smallest, hides, where)
    for nodes in larger:
        measure(nodes)
    print(f"--help: {help_seconds():.3f} s")
