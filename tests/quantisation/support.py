"""Quantised models, and their diagnosis in this process."""

from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, quantize_static

from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.engines.reference.whole import WholeRunner
from bisect_trt.fix.repair import repair
from bisect_trt.graph.index import Graph
from bisect_trt.inputs.bind import Sample
from bisect_trt.quantisation.accuracy import Accuracy
from bisect_trt.quantisation.loss import Limit
from bisect_trt.quantisation.study import Study
from fixtures.builder import Builder
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, session_of

KERNELS = Kernels()


def graph_of(model):
    return model and Graph(onnx.ModelProto.FromString(model.SerializeToString()), Path("nowhere"))


def study_of(folder, model, original, samples, limit=None):
    def reference(variant, weights):
        return WholeRunner(variant, weights, KERNELS)

    return Study(graph_of(model), graph_of(original), samples, Limit(limit), reference, folder)


def diagnosed(model, original, samples, limit, engine=None, fix=None, unverified=False):
    def afterwards(*given):
        if fix:
            repair(fix, *given, allow_unverified=unverified)

    accuracy = limit and Accuracy(graph_of(model), graph_of(original), limit)
    samples = [Sample(str(n), feeds) for n, feeds in enumerate(samples)]
    engine = engine or TamperedEngine()
    return simulate(model, {}, engine, afterwards=afterwards, samples=samples, accuracy=accuracy)


def error_between(model, original, samples):
    """On plain ONNX Runtime, with none of our code."""
    sessions = map(session_of, (model, original))
    actual, expected = (np.array([s.run(None, x)[0] for x in samples]) for s in sessions)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def draws(b, *shape, count=6):
    return [{"x": b.random(*shape).astype(np.float32)} for _ in range(count)]


def finished(b, *outputs):
    return onnx.shape_inference.infer_shapes(b.model(*outputs))


def chain(change=lambda weights: None, count=6):
    """Three products, `first` to `third`, whose weights may be changed in place."""
    b = Builder()
    x, weights = b.input("x", (16, 64)), b.random(3, 64, 64, scale=0.125)
    change(weights)
    for name, weight in zip(("first", "second", "third"), weights, strict=True):
        x = b.op("MatMul", x, weight, name=name)
    return finished(b, x), draws(b, 16, 64, count=count)


def residual_network():
    b = Builder(opset=17)

    def conv(x, name):
        weight = b.random(8, 8, 3, 3, scale=0.12) * np.geomspace(0.1, 2, 8).reshape(8, 1, 1, 1)
        return b.op("Conv", x, weight, b.random(8, scale=0.1), name=name, pads=[1] * 4)

    stem = b.op("Relu", conv(b.input("x", (1, 8, 8, 8)), "stem"))
    inner = b.op("Clip", conv(stem, "inner"), 0.0, 6.0)
    joined = b.op("Relu", b.op("Add", conv(inner, "outer"), stem, name="join"))
    flat = b.op("Flatten", b.op("MaxPool", joined, kernel_shape=[2, 2], strides=[2, 2]))
    result = b.op("Gemm", flat, b.random(32, 128, scale=0.1), b.random(32), transB=1, name="head")
    return finished(b, result), draws(b, 1, 8, 8, 8, count=8)


def by_onnx_runtime(folder, model, samples, **options):
    class Reader(CalibrationDataReader):
        rest = iter(samples)

        def get_next(self):
            return next(self.rest, None)

    onnx.save(model, folder / "float.onnx")
    quantize_static(folder / "float.onnx", folder / "model.onnx", Reader(), **options)
    return onnx.load(folder / "model.onnx")
