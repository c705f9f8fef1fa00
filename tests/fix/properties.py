"""Holds a rewrite to its operator on seeded random nodes, each with fixed and with free shapes.

A test file draws nodes with a function of a generator. `REWRITE_DRAWS=50` multiplies how many.
"""

import dataclasses
import importlib
import os
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from bisect_trt.fix.rewrites import registry
from bisect_trt.graph.types import onnx_type
from tests.fix.equivalence import editor_of, objection

MORE = int(os.environ.get("REWRITE_DRAWS", 1))
_CROSS_CHECKED = 2  # Draws. Each takes as long as all the others together.
MICROSOFT = {"domain": "com.microsoft", "opset": 14}


@dataclass(frozen=True)
class Weight:
    value: np.ndarray


@dataclass(frozen=True)
class Node:
    op_type: str
    inputs: list  # Arrays, Weights, and None for one that is left out.
    attributes: dict = field(default_factory=dict)
    outputs: tuple = (True,)  # Which are wanted.
    opset: int = 19
    domain: str = ""
    may_be_free: bool = True
    fixed_axes: Collection = ()  # Pairs of an input and an axis that stays fixed, like a width.
    tied: bool = False  # Free axes of one size have one name.

    @property
    def feeds(self):
        return {f"in{i}": x for i, x in enumerate(self.inputs) if isinstance(x, np.ndarray)}

    def model(self, free=False):
        names = [f"in{i}" if x is not None else "" for i, x in enumerate(self.inputs)]
        results = [f"out{i}" if wanted else "" for i, wanted in enumerate(self.outputs)]
        node = helper.make_node(
            self.op_type, names, results, "y", domain=self.domain, **self.attributes
        )

        def described(name, x):
            kept = [axis % x.ndim for i, axis in self.fixed_axes if name == f"in{i}"]
            named = [f"n{n}" if self.tied else f"{name}_{i}" for i, n in enumerate(x.shape)]
            shape = [named[i] if free and i not in kept else n for i, n in enumerate(x.shape)]
            return helper.make_tensor_value_info(name, onnx_type(x.dtype), shape)

        graph = helper.make_graph(
            [node],
            "g",
            [described(*feed) for feed in self.feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in results if name],
            [
                numpy_helper.from_array(np.asarray(x.value), name)
                for name, x in zip(names, self.inputs, strict=True)
                if isinstance(x, Weight)
            ],
        )
        opsets = [helper.make_opsetid(*pair) for pair in {self.domain: 1, "": self.opset}.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def changed(self, **attributes):
        return dataclasses.replace(self, attributes={**self.attributes, **attributes})


def floats(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def integers(rng, dtype, *shape):
    """From the type's whole range, with its ends."""
    kind = np.iinfo(dtype)
    x = rng.integers(kind.min, kind.max, shape, dtype, endpoint=True)
    ends = rng.choice(np.array([kind.min, kind.max, 0, 1], dtype), shape)
    return np.where(rng.random(shape) < 0.3, ends, x)


def sizes(rng, count, low=1, high=4):
    return rng.integers(low, high, count, endpoint=True).tolist()


def pick(rng, *options):
    return options[rng.integers(len(options))]


def maybe(rng, value):
    return pick(rng, value, None)


def draws(draw, count):
    return [draw(np.random.default_rng(seed)) for seed in range(count)]


def on_ort(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def applied(key, model):
    """None if the rewrite declines."""
    editor = editor_of(model)
    return editor.model if editor.replace({"y"}, registry()[key].rewrite) else None


def declines(key, node, free=False):
    return applied(key, node.model(free)) is None


def assert_close(results, expected, tolerance, about):
    for got, wanted in zip(results, map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), about
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, str(about))
            continue
        allowed = max(tolerance, 4 * float(np.finfo(wanted.dtype).eps))
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, 0, allowed * float(scale), err_msg=str(about))


def assert_holds(key, draw, count=12, tolerance=1e-5):
    """Every draw on its own values, and the first few as `fix` checks a rewrite."""
    for seed, node in enumerate(draws(draw, count * MORE)):
        expected = on_ort(node.model(), node.feeds)
        for free in {False, node.may_be_free}:
            about = (seed, free, node.op_type, node.opset, node.attributes)
            changed = applied(key, node.model(free))
            assert changed, about
            onnx.shape_inference.infer_shapes(changed, check_type=True, strict_mode=True)
            assert_close(on_ort(changed, node.feeds), expected, tolerance, about)
            if free == node.may_be_free and seed < _CROSS_CHECKED * MORE:
                assert not (said := objection(node.model(free), changed, node.feeds)), (said, about)


def assert_holds_anywhere(key, node):
    assert_holds(key, lambda rng: node, 1)


def assert_passes_suite(key, *modules, declined=(), disputed=(), tolerance=1e-5):
    """ONNX's node tests, with integer and scalar inputs as weights. Only `declined` may be left.

    On the `disputed` ones ONNX Runtime differs from the suite, and a rewrite follows ONNX Runtime.
    """
    suite = importlib.import_module("onnx.backend.test.case.node")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in modules:  # All of them together take ten seconds to load.
            importlib.import_module(f"{suite.__name__}.{module}")
    passed = 0
    for case in suite._NodeTestCases:
        (proto, *others), (inputs, expected) = case.model.graph.node, case.data_sets[0]
        if others or proto.op_type not in registry()[key].OP_TYPES or "_expanded" in case.name:
            continue
        model, feeds = _frozen(case.model, inputs)
        if any(word in case.name for word in disputed):
            expected = on_ort(model, feeds)
        if changed := applied(key, model):
            assert_close(on_ort(changed, feeds), expected, tolerance, case.name)
            passed += 1
        else:
            assert any(word in case.name for word in declined), case.name
    assert passed


def _frozen(original, inputs):
    model, feeds = onnx.ModelProto.FromString(original.SerializeToString()), {}
    model.ir_version, model.graph.node[0].name = 10, "y"
    # Between the first opset that rewrites take and the last that ONNX Runtime does.
    model.opset_import[0].version = min(max(model.opset_import[0].version, 11), 23)
    pairs = zip(list(model.graph.input), map(np.asarray, inputs), strict=True)
    for position, (value, x) in enumerate(pairs):
        if position and (x.dtype.kind in "iu" or not x.ndim or value.name in ("scales", "roi")):
            model.graph.initializer.append(numpy_helper.from_array(x, value.name))
            model.graph.input.remove(value)
        else:
            feeds[value.name] = x
    return model, feeds
