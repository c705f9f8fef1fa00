"""ONNX's node suite on TensorRT-RTX, with nothing of bisect-trt: the yardstick for `fix`."""

import multiprocessing
import os
import re
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, numpy_helper

ORDINARY = {getattr(TensorProto, n) for n in "FLOAT FLOAT16 INT8 UINT8 INT32 INT64 BOOL".split()}
# TensorRT-RTX keeps about 10 bits in a matrix product, so the suite's own 1e-3 is too strict.
TOLERANCE = 1e-2
DEADLINE = 30
GOOD = ("right", "builds")


@dataclass(frozen=True)
class Test:
    name: str
    operator: str
    model: bytes
    feeds: dict
    expected: dict


def tests(pattern=""):
    """Those with ordinary types that ONNX Runtime passes.

    Integer and scalar inputs after the first become weights, as an exporter writes them.
    """
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        model, graph = case.model, case.model.graph
        types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        if "_expanded" in case.name or not types <= ORDINARY or not re.search(pattern, case.name):
            continue
        feeds, expected = (
            {value.name: _array(data) for value, data in zip(values, given, strict=False)}
            for values, given in zip((graph.input, graph.output), case.data_sets[0], strict=True)
        )
        for value in list(graph.input)[1:]:
            if feeds[value.name].dtype.kind in "iu" or not feeds[value.name].ndim:
                graph.initializer.append(numpy_helper.from_array(feeds.pop(value.name), value.name))
                graph.input.remove(value)
        model.ir_version = min(max(model.ir_version, 4), 10)
        operator = max(graph.node, key=lambda node: node.op_type != "Constant").op_type
        test = Test(case.name, operator, model.SerializeToString(), feeds, expected)
        if on_onnxruntime(test.model, test) == "right":
            yield test


def _array(data):
    return numpy_helper.to_array(data) if isinstance(data, TensorProto) else np.asarray(data)


def verdict(results, expected):
    for name, wanted in expected.items():
        got = results[name]
        if got.shape != wanted.shape:
            return "wrong"
        if wanted.dtype.kind != "f":
            close = np.array_equal(got, wanted)
        else:
            scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).mean() if wanted.any() else 1
            close = np.allclose(got, wanted, TOLERANCE, TOLERANCE * np.nan_to_num(scale), True)
        if not close:
            return "wrong"
    return "right"


def on_onnxruntime(model, test):
    ort.set_default_logger_severity(4)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    try:
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        results = session.run(list(test.expected), test.feeds)
    except Exception:
        return "does not run"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return verdict(dict(zip(test.expected, results, strict=True)), test.expected)


def _on_tensorrt(model, test, run):
    import tensorrt_rtx as trt
    from polygraphy.backend.trt import TrtRunner, engine_from_bytes, get_trt_logger

    builder = trt.Builder(get_trt_logger())
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, get_trt_logger())
    if not parser.parse(model):
        return "does not parse"
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        value = test.feeds[tensor.name]
        if not tensor.is_shape_tensor:
            profile.set_shape(tensor.name, *[value.shape] * 3)
        elif value.dtype.kind == "i":
            profile.set_shape_input(tensor.name, *[value.reshape(-1).tolist()] * 3)
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None or not run:
        return "does not build" if plan is None else "builds"
    with TrtRunner(engine_from_bytes(plan)) as runner:
        feeds = {name: test.feeds[name] for name in runner.get_input_metadata()}
        return verdict(runner.infer(feeds, check_inputs=False), test.expected)


def _serve(pipe, run):
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    sys.modules.setdefault("torch", None)  # Polygraphy would spend seconds on importing it.
    for stream in (1, 2):  # TensorRT prints past its logger.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    while True:
        model, test = pipe.recv()
        try:
            pipe.send(_on_tensorrt(model, test, run))
        except Exception as error:
            pipe.send(f"gives no answer ({error!r:.200})")
            return  # Its CUDA context may be poisoned.


class PlainTensorRT:
    """One long-lived process, which is replaced when it dies or hangs."""

    def __init__(self, run):
        self._run = run
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._run), daemon=True)
        self._process.start()
        theirs.close()

    def __call__(self, model, test):
        try:
            self._pipe.send((model, test))
            said = self._pipe.recv() if self._pipe.poll(DEADLINE) else "gives no answer (hangs)"
        except (EOFError, OSError):
            said = "gives no answer (crashes)"
        if said.startswith("gives no answer"):
            self.close()
            self._start()
        return said

    def close(self):
        self._process.kill()
        self._process.join()


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True
