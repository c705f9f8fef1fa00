"""An engine that obeys a model's types as TensorRT does, and small models for it."""

import functools

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from bisect_trt.core.experiment import BuildConfig
from bisect_trt.engines.custom import CustomEngine
from bisect_trt.fix.repair import repair
from bisect_trt.inputs.bind import Sample
from tests.simulation.harness import simulate
from tests.support import parse


class MatMul(OpRun):
    """Sixteen terms at a time, onto a sum in the operands' type."""

    def _run(self, a, b):
        total = np.zeros((*a.shape[:-1], b.shape[-1]), a.dtype)
        for start in range(0, len(b), 16):
            some = slice(start, start + 16)
            total = (total + np.float32(a[..., some]) @ np.float32(b[some])).astype(a.dtype)
        return (total,)


class Typed:
    float32_bits = 13

    def build(self, model):
        evaluator = ReferenceEvaluator(model, new_ops=[MatMul])

        def run(feeds):
            with np.errstate(all="ignore"):
                return evaluator.run(None, feeds)

        return run


def normal(*shape, scale=1.0, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def model_of(text, **weights):
    model = parse(text)
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def converted(folder, model, samples, engine=None, precision="fp16", **problem):
    """The findings of `fix`, and the model that it wrote."""
    path = folder / "converted.onnx"
    found = simulate(
        model,
        None,
        engine or CustomEngine(Typed()),
        afterwards=functools.partial(repair, path),
        config=BuildConfig(precision),
        samples=[Sample(str(number), feeds) for number, feeds in enumerate(samples)],
        **problem,
    )
    return found, onnx.load(path) if path.exists() else None


def error_on(feeds, original, written):
    right, got = (Typed().build(model)(feeds)[0] for model in (original, written))
    return float(np.linalg.norm(got - right) / np.linalg.norm(right))
