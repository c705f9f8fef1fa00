"""Checks a race that was reported, with Polygraphy and ONNX Runtime alone: no code of the product.

    python -m benchmarks.confirm_race MODEL --before TENSOR --after TENSOR --cure TENSOR

The model takes `x`, a batch of 224 by 224 images. It is built for batches of 1, 32 and 32.
"""

import argparse
import os
import sys

import numpy as np
import onnx
import onnxruntime

IMAGE, RUNS = (3, 224, 224), 12


def runs_of(path, marks, x):
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    sys.modules.setdefault("torch", None)
    from polygraphy.backend import trt

    model = onnx.load(path)
    for name in marks:
        model.graph.output.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        )
    profile = trt.Profile().add("x", (1, *IMAGE), (32, *IMAGE), (32, *IMAGE))
    network = trt.network_from_onnx_bytes(model.SerializeToString())
    engine = trt.engine_from_network(network, trt.CreateConfig(tf32=True, profiles=[profile]))
    with trt.TrtRunner(engine) as runner:
        return [{k: np.array(v) for k, v in runner.infer({"x": x}).items()} for _ in range(RUNS)]


def farthest(runs, name, value):
    return max(np.linalg.norm(run[name] - value) / np.linalg.norm(value) for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for flag in ("--before", "--after", "--cure"):
        parser.add_argument(flag, required=True)
    arguments = parser.parse_args()
    x = np.random.default_rng(0).standard_normal((8, *IMAGE), np.float32)
    session = onnxruntime.InferenceSession(arguments.model, providers=["CPUExecutionProvider"])
    output, (right,) = session.get_outputs()[0].name, session.run(None, {"x": x})
    for marks in ([arguments.before, arguments.after], [arguments.cure]):
        runs = runs_of(arguments.model, marks, x)
        for name in marks:
            print(f"{name} moves by {farthest(runs, name, runs[0][name]):.2g} between runs")
        print(f"The output is off by up to {farthest(runs, output, right):.2g}", flush=True)


if __name__ == "__main__":
    main()
