"""Holds a rewrite to the node that it replaces."""

from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.fix.crosscheck import CrossCheck
from bisect_trt.fix.rewrites import registry
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import dimensions, numpy_type
from tests.support import parse, run_on_ort

KERNELS = Kernels()


def editor_of(model):
    graph = Graph(model, Path())
    return Editor(graph, lambda name: (graph.element_type(name), dimensions(graph.types[name])))


def on_reference(graph, float32_bits=23):
    return Interpreter(graph, KERNELS, float32_bits)


def objection(model, changed, feeds, profiles=()):
    """What `fix` would say against the changed model, at other sizes and on awkward values."""
    check = CrossCheck(Graph(model, Path()), feeds, on_reference, profiles)
    return check.objection(Graph(changed, Path()))


def random_feeds(model):
    rng = np.random.default_rng(0)
    return {
        value.name: rng.standard_normal(
            [4 if d == "n" else d for d in dimensions(value.type)]
        ).astype(numpy_type(value.type.tensor_type.elem_type))
        for value in model.graph.input
    }


def rewritten(key, text, opset=21):
    """The model with its node `y` rewritten. None if the rewrite declines."""
    editor = editor_of(parse(text, opset))
    return editor.model if editor.replace({"y"}, registry()[key].rewrite) else None


def assert_equivalent(key, text, opset=21, tolerance=1e-5, original=None, **feeds):
    model, changed = parse(text, opset), rewritten(key, text, opset)
    onnx.shape_inference.infer_shapes(changed, check_type=True, strict_mode=True)
    feeds = {**random_feeds(model), **feeds}
    (expected,) = (original or run_on_ort)(model, feeds)
    (actual,) = run_on_ort(changed, feeds)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)
    assert not (said := objection(model, changed, feeds)), said
    return changed


def on_onnx_evaluator(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def op_types(model):
    return [node.op_type for node in model.graph.node]
