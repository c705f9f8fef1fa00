"""Applies general remedies as `fix` does, and holds the result to the original."""

import types
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from bisect_trt.diagnose.problem import Problem
from bisect_trt.engines.budget import Budget
from bisect_trt.fix.draft import Drafter
from bisect_trt.fix.remedy import Remedy
from bisect_trt.graph.index import Graph, all_nodes
from bisect_trt.inputs.bind import Sample
from bisect_trt.session.start import Session
from tests.fix.equivalence import objection, on_reference
from tests.support import TamperedEngine, parse, run_on_ort

SEEDS = range(12)


def model_of(text, opset=21, **weights):
    model = parse(text, opset)
    model.graph.initializer.extend(numpy_helper.from_array(v, n) for n, v in weights.items())
    return model


def drafter_of(model, feeds, **problem):
    engines = types.SimpleNamespace(engine=TamperedEngine(), budget=Budget())
    session = Session(engines, on_reference, Path("nowhere"))
    return Drafter(Problem(Graph(model, Path()), [Sample("", feeds)], **problem), session, {})


def changed(model, *steps):
    """Each step is a remedy and the names of its nodes. None if one does not apply."""
    drafter = drafter_of(model, {})
    after = drafter.problem(())
    for how, *names in steps:  # Unchecked, since `assert_same` has the inputs to check it on.
        after = after and drafter._apply(after, Remedy("general", tuple(names), how))
    return after and after.graph.model


def assert_same(model, after, feeds, tolerance=1e-5):
    assert after is not None
    onnx.shape_inference.infer_shapes(after, check_type=True, strict_mode=True)
    assert after.graph.output == model.graph.output
    for actual, expected in zip(run_on_ort(after, feeds), run_on_ort(model, feeds), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), *[tolerance] * 2)
    assert not (said := objection(model, after, feeds)), said


def operators(model):
    return [node.op_type for node in all_nodes(model.graph.node)]


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def integers(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def declared(feeds):
    """The inputs of a graph that takes these feeds, with every size free."""

    def one(name, value):
        element = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(value.dtype))
        dims = ",".join(f"{name}{axis}" for axis in range(value.ndim))
        return f"{element.lower()}{f'[{dims}]' * bool(dims)} {name}"

    return ", ".join(one(*feed) for feed in feeds.items())
