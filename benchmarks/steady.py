"""Runs a model many times back to back, with Polygraphy and ONNX Runtime alone: none of our code.

    python -m benchmarks.steady MODEL INPUT.npz [CHANGED ...] [--fp16] [--runs 2000]

It prints what it saw of MODEL, and of each CHANGED model, as JSON.
"""

import argparse
import contextlib
import ctypes
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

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


def engine_of(model, feeds, batch=0):
    """For the shapes of `feeds`, or with `batch` for every batch from one to that."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    sys.modules.setdefault("torch", None)
    from polygraphy.backend import trt
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    profile = trt.Profile()
    for name, value in feeds.items():
        least, most = (1, batch) if batch else (len(value), len(value))
        profile.add(name, *((rows, *value.shape[1:]) for rows in (least, most, most)))
    network = trt.network_from_onnx_bytes(model.SerializeToString())
    config = trt.CreateConfig(tf32=True, profiles=[profile])
    return trt.TrtRunner(trt.engine_from_network(network, config))


def launched(runner):
    return lambda: runner.context.execute_async_v3(runner.stream.ptr)


def replayed(runner):
    """As a CUDA graph, which leaves out the host's time to launch each kernel."""
    cuda = ctypes.CDLL("libcuda.so.1")
    stream, graph, ready = ctypes.c_void_p(runner.stream.ptr), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuStreamBeginCapture_v2(stream, 0) == 0
    assert launched(runner)()
    assert cuda.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
    assert cuda.cuGraphInstantiateWithFlags(ctypes.byref(ready), graph, ctypes.c_ulonglong(0)) == 0
    return lambda: cuda.cuGraphLaunch(ready, stream)


def latencies_of(runners, how=launched):
    """The least of forty rounds, in milliseconds, with nothing copied.

    The engines take turns in one process. The time to launch a small network's kernels is most of
    its latency, and differs by up to 70% from one process to the next.
    """
    starts, rounds = list(map(how, runners)), [[] for _ in runners]
    for _ in range(40):
        for runner, start, times in zip(runners, starts, rounds, strict=True):
            began = time.perf_counter()
            for _ in range(10):
                start()
            runner.stream.synchronize()
            times.append(100 * (time.perf_counter() - began))
    return [min(times) for times in rounds]


def repeated(runner, feeds, output, right, runs):
    """With dynamic shapes, TensorRT-RTX swaps in other kernels, and each swap is one change."""
    results = [runner.infer(feeds, check_inputs=False)[output].copy()]
    for _ in range(runs - 1):
        result = runner.infer(feeds, check_inputs=False)[output]
        if not np.array_equal(result, results[-1], equal_nan=True):
            results.append(result.copy())
    errors = [float(np.linalg.norm(each - right) / np.linalg.norm(right)) for each in results]
    return {
        "runs": runs,
        "changes": len(results) - 1,
        "results": len({each.tobytes() for each in results}),
        "error": float(np.nan_to_num(np.max(errors), nan=np.inf, posinf=np.inf)),
    }


def measure(path, sample, changed=(), *, fp16=False, runs=2000, batch=0, alone=None):
    """`alone` is a context in which nothing else uses the GPU. The latencies are taken there."""
    feeds = dict(np.load(sample))
    output, right = reference(path, feeds)
    plain = onnx.load(path)
    models = [in_fp16(plain) if fp16 else plain, *map(onnx.load, changed)]
    with contextlib.ExitStack() as stack:
        runners = [stack.enter_context(engine_of(model, feeds, batch)) for model in models]
        counts = [min(runs, 200) if changed else runs, *[runs] * len(changed)]
        pairs = zip(runners, counts, strict=True)
        seen = [repeated(runner, feeds, output, right, count) for runner, count in pairs]
        if alone:
            with alone:
                for each, latency in zip(seen, latencies_of(runners), strict=True):
                    each["latency"] = latency
    return seen


def side_by_side(jobs):
    """Runs each in a process, where the others bring races out, and gives it its `alone`."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        shared = manager.Barrier(len(jobs)), manager.Lock()
        futures = {key: pool.submit(_with_a_turn, job, *shared) for key, job in jobs.items()}
        return {key: future.result() for key, future in futures.items()}


def _with_a_turn(job, barrier, lock):
    @contextlib.contextmanager
    def alone():
        barrier.wait()
        with lock:
            yield
        barrier.wait()  # A process that ends would disturb those that are still timed.

    try:
        return job(alone=alone())
    except Exception:
        barrier.abort()
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", metavar="model")
    parser.add_argument("sample", metavar="input")
    parser.add_argument("changed", nargs="*", help="models that should give the same values")
    parser.add_argument("--fp16", action="store_true", help="convert MODEL plainly")
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=0, help="build for batches up to this")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
