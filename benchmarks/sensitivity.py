"""Plants faint faults at random nodes of real architectures, and counts those that findings name.

    python -m benchmarks.sensitivity FOLDER [--engine rounding] [--seeds 2] [--seconds 200]

FOLDER holds the models of `benchmarks.small_models`. Each job picks a few nodes, and gives the
engine two more inputs at each: a factor and a shift for its result. One build serves many faults.
"""

import argparse
import hashlib
import itertools
import json
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import bisect_trt
from benchmarks.small_models import NAMES, values_of
from bisect_trt import thresholds
from bisect_trt.graph.index import Graph
from tests.simulation.rounding import RoundingEngine, plant

KINDS = ("scale", "bias", "row", "channel")
SIZES = (0.003, 0.01, 0.02, 0.05, 0.1, 0.3)
NODES_A_JOB = 6
NO_EFFECT = 1e-3  # Of the fault's own size. A norm takes out a scale, and a softmax a bias.


class Switchable:
    """A Python candidate on a real engine, in which each of some nodes can be made wrong."""

    name = "switchable"

    def __init__(self, engine, shapes):
        self.engine, self.shapes, self.fault, self.built = engine, shapes, {}, {}

    def build(self, model):
        key = hashlib.sha256(model.SerializeToString()).digest()
        present = [node.name for node in model.graph.node if node.name in self.shapes]
        if key not in self.built:
            self.built[key] = self.engine.build(self._with_switches(model, present))
        switches = {}
        for name in present:
            values = zip(("Mul", "Add"), self.fault.get(name, (1, 0)), strict=True)
            switches |= {
                f"{name}/{k}": np.full(self.shapes[name], v, np.float32) for k, v in values
            }
        return lambda feeds: self.built[key]({**feeds, **switches})

    def _with_switches(self, model, names):
        switches = {name: (f"{name}/Mul", f"{name}/Add") for name in names}
        model = plant(model, switches)
        for name, pair in switches.items():
            kind = onnx.TensorProto.FLOAT, self.shapes[name]
            model.graph.input.extend(helper.make_tensor_value_info(each, *kind) for each in pair)
        return model


class Rtx:
    def __init__(self):
        self.kernels, self.configs = None, []  # Compiling them would take most of the time.

    def build(self, model):
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
        sys.modules.setdefault("torch", None)
        from polygraphy.backend import trt
        from polygraphy.logger import G_LOGGER

        G_LOGGER.module_severity = G_LOGGER.CRITICAL
        network = trt.network_from_onnx_bytes(model.SerializeToString())
        engine = trt.engine_from_network(network, trt.CreateConfig(tf32=True))
        self.configs.append(config := engine.create_runtime_config())
        self.kernels = self.kernels or config.create_runtime_cache()
        config.set_runtime_cache(self.kernels)
        if (context := engine.create_execution_context(config)) is None:
            self.kernels = None
            raise RuntimeError("No execution context could be created.")
        runner = trt.TrtRunner(context)
        runner.activate()
        return lambda feeds: runner.infer(feeds, check_inputs=False)


def fault_of(kind, size, value, rng):
    """The factor and the shift. A channel is axis 1 of an image, and else the last."""
    factor = np.ones(value.shape, np.float32)
    if kind == "bias":
        return factor, size * np.sqrt(np.mean(value**2))
    axis = {"row": max(value.ndim - 2, 0), "channel": 1 if value.ndim == 4 else -1}.get(kind)
    part = (
        factor if axis is None else factor.swapaxes(0, axis)[rng.integers(value.shape[axis]), ...]
    )
    part *= 1 + size
    return factor, 0


def relative(actual, expected):
    if expected.dtype.kind != "f":
        return float(np.mean(actual != expected))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def passes_polygraphy(actual, expected):
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        results = SimpleCompareFunc()(IterationResult(actual), IterationResult(expected))
    return all(map(bool, results.values()))


def job(folder, name, precision, seed, engine, end):
    thresholds.REPEAT_SECONDS = 0.01  # Races are not the subject, and jobs share the GPU.
    rng = np.random.default_rng([seed, NAMES.index(name), precision == "FP16"])
    model, feeds = (
        onnx.load(path := folder / f"{name}.onnx"),
        {"x": np.load(folder / f"{name}.npy")},
    )
    graph = Graph(onnx.load(path), folder)
    usable = sorted(
        graph.ancestors(graph.outputs, by_value=True) - graph.derived - graph.quantizers
    )
    usable = [i for i in usable if graph.element_type(graph.writes[i][0]) == onnx.TensorProto.FLOAT]
    made = {graph.nodes[i].name: graph.writes[i][0] for i in rng.choice(usable, NODES_A_JOB, False)}
    ranked = [node.input[0] for node in graph.nodes if node.op_type in ("TopK", "ArgMax")]
    right = values_of(model, feeds, list({*made.values(), *graph.outputs, *ranked}))
    expected = {output: right[output] for output in graph.outputs}
    shapes = {node: right[tensor].shape for node, tensor in made.items()}
    candidate = Switchable(RoundingEngine() if engine == "rounding" else Rtx(), shapes)
    first_results = []

    class Watched:
        """Keeps what the whole model gives, for the other two checks."""

        def build(self, built):
            run = candidate.build(built)
            whole = tuple(value.name for value in built.graph.output) == graph.outputs
            if whole and not first_results:
                first_results.append({n: np.array(v) for n, v in run(feeds).items()})
            return run

    faults = [(node, kind) for kind in KINDS for node in made]
    for node, kind in [(None, "none"), *(faults[i] for i in rng.permutation(len(faults)))]:
        if time.time() > end:
            return
        size = float(rng.choice(SIZES)) if node else 0.0
        candidate.fault = {node: fault_of(kind, size, right[made[node]], rng)} if node else {}
        moved = values_of(plant(model, candidate.fault), feeds, [*graph.outputs, *ranked])
        effect = max(relative(value, right[tensor]) for tensor, value in moved.items())
        if node and effect < NO_EFFECT * size * (0.01 if kind in KINDS[2:] else 1):
            continue
        first_results.clear()
        options = {"fp16": precision == "FP16", "time_limit": 90}
        result = bisect_trt.run(path, feeds, candidate=Watched(), **options)
        actual = first_results[0] if first_results else expected
        findings = [[each.name for each in finding.nodes] for finding in result.findings]
        warnings = [text for text in result.warnings if " wrong" in text]
        row = {
            **{"model": name, "precision": precision, "node": node, "kind": kind, "size": size},
            **{"effect": effect, "verdict": result.verdict, "findings": findings},
            "proven": [finding.proven for finding in result.findings],
            "warnings": warnings,
            "finding": any(node in names for names in findings),
            "error": max(relative(actual[output], expected[output]) for output in expected),
            "polygraphy": not passes_polygraphy(actual, expected),
            **{"reach": result.reach and vars(result.reach), "seconds": result.cost.seconds},
            "summary": result.summary,
        }
        with open(folder / "sensitivity.jsonl", "a") as file:
            file.write(json.dumps(row) + "\n")


def table(rows):
    """The tuned check allows twice the error of the healthy engine, which no user knows."""
    print(
        "| Model | Precision | Healthy runs accused: ours, Polygraphy's default | Faults over the "
        "target | Named | Proven | Tuned check | Smaller faults | Named | Tuned check |"
    )
    print("| --- | --- |" + " ---: |" * 8)
    for name, precision in itertools.product(NAMES, ("FP32", "FP16")):
        own = [row for row in rows if (row["model"], row["precision"]) == (name, precision)]
        healthy = [row for row in own if not row["node"]]
        tuned = 2 * max((row["error"] for row in healthy), default=0)
        target = 0.05 if name == "quantised" else 0.02
        large = [row for row in own if row["size"] >= target]
        small = [row for row in own if 0 < row["size"] < target]
        accused = sum(bool(row["verdict"] != "agree" or row["warnings"]) for row in healthy)
        cells = [f"{accused}, {sum(row['polygraphy'] for row in healthy)} of {len(healthy)}"]
        for group in (large, small):
            cells += [len(group), sum(row["finding"] for row in group)]
            if group is large:
                cells.append(sum(row["finding"] and any(row["proven"]) for row in group))
            cells += [sum(row["error"] > tuned for row in group)]
        print("| " + " | ".join(map(str, (name, precision, *cells))) + " |")
    blamed = (zip(row["findings"], row["proven"], strict=True) for row in rows)
    pairs = [(row, pair) for row, each in zip(rows, blamed, strict=True) for pair in each]
    wrong = sum(proven and row["node"] not in names for row, (names, proven) in pairs)
    print(f"Proven of a healthy node: {wrong} of {len(pairs)} findings")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engine", choices=("tensorrt-rtx", "rounding"), default="tensorrt-rtx")
    parser.add_argument("--only", default="", help="a pattern for `model precision`")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=2, help="jobs for each model and precision")
    parser.add_argument("--seconds", type=float, default=200, help="after which no fault is begun")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_args()
    (saved := given.folder / "sensitivity.jsonl").write_text("")
    seeds, end = (
        range(given.first_seed, given.first_seed + given.seeds),
        time.time() + given.seconds,
    )
    with ProcessPoolExecutor(given.jobs) as pool:
        jobs = [
            pool.submit(job, given.folder, name, precision, seed, given.engine, end)
            for seed, name, precision in itertools.product(seeds, NAMES, ("FP32", "FP16"))
            if re.search(given.only, f"{name} {precision}")
        ]
    table([json.loads(line) for line in saved.read_text().splitlines()])
    for each in jobs:
        each.result()


if __name__ == "__main__":
    main()
