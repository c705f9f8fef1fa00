"""The nodes that each rewrite's own tests draw, rewritten and given to TensorRT-RTX."""

import functools
import importlib
import sys

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from bisect_trt.fix.rewrites import registry
from bisect_trt.graph.types import onnx_type
from tests.fix.properties import MORE, Node, Weight, applied, assert_close, draws, on_ort

TESTS = {key: importlib.import_module(f"tests.fix.rewrites.test_{key}") for key in registry()}
DRAWN = [key for key, tests in TESTS.items() if hasattr(tests, "draw")]
ONE = np.ones(1, np.float32)
TF32 = 3e-3  # Of the largest value. A matrix product keeps 11 bits of each factor.


@functools.cache
def tensorrt():
    trt = importlib.import_module("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.ERROR)
    return trt, logger, trt.Builder(logger)


def loads_opset(opset):
    try:
        return bool(on_ort(Node("Neg", [ONE], opset=opset).model(), {"in0": ONE}))
    except Fail:
        return False


def plan_of(key, node, free):
    trt, logger, builder = tensorrt()
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    model = applied(key, node.model(free and node.may_be_free))
    for output, value in zip(model.graph.output, on_ort(node.model(), node.feeds), strict=True):
        output.type.tensor_type.elem_type = onnx_type(value.dtype)
    parsed = parser.parse(model.SerializeToString())
    assert parsed, parser.get_error(0)
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        shape = node.feeds[tensor.name].shape
        largest = [n * 2 if size < 0 else n for n, size in zip(shape, tensor.shape, strict=True)]
        profile.set_shape(tensor.name, shape, shape, largest)
    config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config)


@pytest.mark.builder
@pytest.mark.parametrize("key", DRAWN)
def test_the_rewritten_node_builds(key):
    for seed, node in enumerate(draws(TESTS[key].draw, MORE)):
        assert plan_of(key, node, free=seed % 2 == 0), (seed, node.op_type, node.attributes)


@pytest.mark.builder
def test_an_antialiased_resize_by_scales_builds_for_free_sizes():
    inputs = [np.ones((1, 1, 9, 9), np.float32), None, Weight(np.float32([1, 1, 0.5, 1.1]))]
    assert plan_of("resize", Node("Resize", inputs, {"mode": "linear", "antialias": 1}), free=True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3 * MORE))
@pytest.mark.parametrize("key", DRAWN)
def test_the_engine_gives_the_original_results(key, seed, monkeypatch):
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
    monkeypatch.setitem(sys.modules, "torch", None)  # Polygraphy would spend seconds to import it.
    polygraphy = importlib.import_module("polygraphy.backend.trt")
    node = TESTS[key].draw(np.random.default_rng(seed))
    if not loads_opset(node.opset):
        pytest.skip(f"this ONNX Runtime lacks opset {node.opset}")
    engine = polygraphy.engine_from_bytes(plan_of(key, node, free=seed % 2 == 0))
    with polygraphy.TrtRunner(engine) as runner:
        feeds = {name: node.feeds[name] for name in runner.get_input_metadata()}
        found = runner.infer(feeds, check_inputs=False)
        results = [np.array(found[f"out{i}"]) for i, wanted in enumerate(node.outputs) if wanted]
    # ONNX Runtime 1.30 reads past the end of a complex signal, so it is given the rewritten STFT.
    expected = on_ort(applied(key, node.model()) if key == "stft" else node.model(), node.feeds)
    assert_close(results, expected, TF32, (node.op_type, node.attributes))
