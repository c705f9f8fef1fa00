"""Runs a model many times back to back, with Polygraphy and ONNX Runtime alone: none of our code.

    python -m benchmarks.steady MODEL INPUT.npz [--original MODEL] [--fp16] [--runs 2000]

It prints what it saw as JSON.
"""

import argparse
import json
import os
import sys
import time

import numpy as np
import onnx
import onnxruntime


def in_fp16(model):
    """ONNX Runtime's plain conversion."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
    converted.topological_sort()
    return converted.model


def reference(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.get_outputs()[0].name, session.run(None, feeds)[0]


def engine_of(model, batch):
    """`batch` is the largest of a profile that begins at one, or zero for no profile."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    sys.modules.setdefault("torch", None)
    from polygraphy.backend import trt

    profile = trt.Profile()
    for value in model.graph.input if batch else ():
        rest = [size.dim_value for size in value.type.tensor_type.shape.dim[1:]]
        profile.add(value.name, (1, *rest), (batch, *rest), (batch, *rest))
    network = trt.network_from_onnx_bytes(model.SerializeToString())
    config = trt.CreateConfig(tf32=True, profiles=[profile])
    return trt.TrtRunner(trt.engine_from_network(network, config))


def latency_of(runner):
    """The least of fifteen rounds, in milliseconds, with nothing copied."""
    rounds = []
    for _ in range(15):
        began = time.perf_counter()
        for _ in range(10):
            runner.context.execute_async_v3(runner.stream.ptr)
        runner.stream.synchronize()
        rounds.append(100 * (time.perf_counter() - began))
    return min(rounds)


def measure(path, sample, original=None, *, fp16=False, runs=2000, batch=0, alone=None):
    """`alone` is a context in which nothing else uses the GPU. The latency is taken there."""
    feeds = dict(np.load(sample))
    output, right = reference(original or path, feeds)
    model = onnx.load(path)
    with engine_of(in_fp16(model) if fp16 else model, batch) as runner:
        results = [runner.infer(feeds, check_inputs=False)[output].copy()]
        for _ in range(runs - 1):
            result = runner.infer(feeds, check_inputs=False)[output]
            if not np.array_equal(result, results[0], equal_nan=True):
                results.append(result.copy())
        latency = None
        if alone:
            with alone:
                latency = latency_of(runner)
    errors = [float(np.linalg.norm(each - right) / np.linalg.norm(right)) for each in results]
    return {
        "runs": runs,
        "unlike the first": len(results) - 1,
        "results": len({each.tobytes() for each in results}),
        "error": float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf)),
        "latency": latency,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", metavar="model")
    parser.add_argument("sample", metavar="input")
    parser.add_argument("--original", help="the model that gives the right values")
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=0, help="build for batches up to this")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
