"""Finds real TensorRT faults in random chains, and checks each verdict by brute force.

    python -m benchmarks.fresh_faults [--chains 320 | --seeds N ...] [--jobs N]

The check shares nothing with the product. It cuts models itself, takes right values from a plain
ONNX Runtime session, runs them through Polygraphy with no cache, and calls a tensor wrong if an
element is off by a tenth of its standard deviation. Set POLYGRAPHY_USE_TENSORRT_RTX=1 for RTX.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from polygraphy.backend import trt
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER

from benchmarks.random_chains import chain
from bisect_trt.core.options import Request
from tests.warm import warm_workers

_WRONG = 0.1


class BruteForce:
    def __init__(self, model, value):
        self.model = model
        self.everything = {node.name for node in model.graph.node}
        names = [node.output[0] for node in model.graph.node]
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.right = {"x": value}
        marked, _ = self._cut(self.everything, names)
        session = ort.InferenceSession(
            marked.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self.right.update(zip(names, session.run(names, self.right), strict=True))

    def result(self, names, marks=()):
        """'right', 'wrong', or the stage at which the engine failed."""
        model, feeds = self._cut(names, marks)
        stage = "parse error"
        try:
            network = trt.network_from_onnx_bytes(model.SerializeToString())
            stage = "build error"
            plan = trt.engine_bytes_from_network(network, trt.CreateConfig(tf32=True))
            stage = "start error"
            with trt.TrtRunner(trt.engine_from_bytes(plan)) as runner:
                stage = "run error"
                errors = [
                    np.abs(got - self.right[name]).max() / max(self.right[name].std(), 1e-6)
                    for name, got in runner.infer(feeds).items()
                ]
        except PolygraphyException:
            return stage
        return "right" if all(error < _WRONG for error in errors) else "wrong"

    def objections(self, finding, only):
        names = {node.name for node in finding.nodes}
        symptom = finding.cause if finding.kind == "unsupported" else "wrong"
        found = [] if self.result(names) == symptom else ["does not fail alone"]
        for name in sorted(names) if len(names) > 1 else ():
            if self.result(names - {name}) == symptom:
                found.append(f"fails without {name}")
        if (
            only
            and finding.hidden_by
            and self.result(self.everything, finding.hidden_by) != "right"
        ):
            found.append("the marks do not cure it")
        return found

    def _cut(self, names, marks):
        nodes = [node for node in self.model.graph.node if node.name in names]
        read = [name for node in nodes for name in node.input]
        made = [node.output[0] for node in nodes]
        feeds = {name: self.right[name] for name in read if name in self.right and name not in made}
        graph = helper.make_graph(
            nodes,
            "cut",
            [helper.make_tensor_value_info(name, 1, value.shape) for name, value in feeds.items()],
            [
                helper.make_tensor_value_info(n, 1, None)
                for n in made
                if n not in read or n in marks
            ],
            [weight for weight in self.model.graph.initializer if weight.name in read],
        )
        return helper.make_model(graph, opset_imports=self.model.opset_import, ir_version=10), feeds


def search(seeds):
    G_LOGGER.module_severity = G_LOGGER.CRITICAL + 1
    rows = []
    with warm_workers() as run, tempfile.TemporaryDirectory() as name:
        model_path, input_path = Path(name, "model.onnx"), Path(name, "x.npy")
        for seed in seeds:
            model, value = chain(seed)
            onnx.save(model, model_path)
            np.save(input_path, value)
            findings = run(Request(model_path, [str(input_path)], time_limit=45))
            if findings.verdict == "inconclusive" and not findings.complete:
                print(f"seed {seed}: {findings.summary}", flush=True)
            for finding in findings.findings:
                check = BruteForce(model, value)
                objections = check.objections(finding, only=len(findings.findings) == 1)
                operators = " ".join(node.op_type for node in finding.nodes)
                rows.append((finding.proven, not objections, operators))
                print(
                    f"seed {seed}: {finding.kind} {finding.cause}, proven {finding.proven}: "
                    f"{operators}; hidden by {list(finding.hidden_by)}; "
                    f"{findings.cost.builds} builds; "
                    f"{', '.join(objections) or 'confirmed'}",
                    flush=True,
                )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chains", type=int, default=320)
    parser.add_argument("--seeds", type=int, nargs="+", help="these chains only")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    seeds = arguments.seeds or range(arguments.chains)
    shares = [seeds[job :: arguments.jobs] for job in range(arguments.jobs)]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        rows = [row for found in pool.map(search, shares) for row in found]
    proven = [confirmed for is_proven, confirmed, _ in rows if is_proven]
    print(
        f"{len(seeds)} chains, {len(rows)} findings of "
        f"{len({row[2] for row in rows})} operator patterns; {len(proven)} proven, "
        f"of which {sum(proven)} confirmed and {len(proven) - sum(proven)} refuted"
    )


if __name__ == "__main__":
    main()
