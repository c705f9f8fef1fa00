"""Runs a model many times back to back, with Polygraphy and ONNX Runtime alone: none of our code.

python -m benchmarks.steady MODEL INPUT.npz [--runs 10000]
"""

import argparse
import os
import sys

import numpy as np
import onnxruntime

WRONG_FROM = 0.01  # Rounding gives a tenth of this.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("input")
    parser.add_argument("--runs", type=int, default=10_000)
    arguments = parser.parse_args()
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    sys.modules.setdefault("torch", None)
    from polygraphy.backend import trt

    feeds = dict(np.load(arguments.input))
    session = onnxruntime.InferenceSession(arguments.model, providers=["CPUExecutionProvider"])
    output, right = session.get_outputs()[0].name, session.run(None, feeds)[0]
    network = trt.network_from_onnx_path(arguments.model)
    with trt.TrtRunner(trt.engine_from_network(network, trt.CreateConfig(tf32=True))) as runner:
        runs = [
            runner.infer(feeds, check_inputs=False)[output].copy() for _ in range(arguments.runs)
        ]
    errors = np.array([np.linalg.norm(run - right) for run in runs]) / np.linalg.norm(right)
    results = {run.tobytes() for run in runs}
    print(
        f"{arguments.model}: {np.sum(errors > WRONG_FROM)} of {len(runs)} runs are wrong, "
        f"the worst by {errors.max():.2g}, with {len(results)} different results"
    )


if __name__ == "__main__":
    main()
