"""The stand-in itself: it must behave as NVIDIA's reference says, or tests on it show nothing."""

import ctypes
import functools
import json
import re

import numpy as np
import pytest

from tests.standin.interpreter import RELEASES, Fault, build
from tests.support import parse

PRODUCT = parse("g (float[4,4] x) => (float[4,4] y) { m = MatMul(x, x)  y = Relu(m) }")
SQUARE = parse("g (float[4] x) => (float[4] y) { square = Mul(x, x)  y = Sqrt(square) }")
# For 8.6, 10.3, 10.16 and 11, from python/src in each release branch of NVIDIA/TensorRT.
OFFERED = {
    "BuilderFlag.FP16": "yyyn",
    "BuilderFlag.BF16": "nyyn",
    "BuilderFlag.OBEY_PRECISION_CONSTRAINTS": "yyyn",
    "BuilderFlag.ERROR_ON_TIMING_CACHE_MISS": "nyyy",
    "BuilderFlag.EDITABLE_TIMING_CACHE": "nnyy",
    "DataType.INT64": "nyyy",
    "NetworkDefinitionCreationFlag.EXPLICIT_BATCH": "yyyn",
    "NetworkDefinitionCreationFlag.STRONGLY_TYPED": "nyyy",
    "TacticSource.CUBLAS": "yyyn",
    "MemoryPoolType.TACTIC_SHARED_MEMORY": "nyyy",
    "IAlgorithmSelector": "yyyn",
    "IDebugListener": "nyyy",
    "ILayer.precision": "yyyn",
    "INetworkDefinition.mark_unfused_tensors_as_debug_tensors": "nnyy",
    "ITimingCache.update": "nnyy",
    "ParserError.node_name": "nyyy",
}


@pytest.fixture
def load(stand_in, monkeypatch):
    def load(release, *faults, **timing):
        installed = stand_in(release).plant(*faults, **timing)
        return installed, installed.module(monkeypatch)

    return load


def execute(installed, trt, plan, value):
    """For an engine from `x` to a `y` of the same size."""
    cuda, x, y = ctypes.CDLL(installed.cuda), ctypes.c_void_p(), ctypes.c_void_p()
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(plan)
    context, result = engine.create_execution_context(), np.empty_like(value)
    for name, address in (("x", x), ("y", y)):
        cuda.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(value.nbytes))
        context.set_tensor_address(name, address.value)
    ctypes.memmove(x, value.ctypes.data, value.nbytes)
    assert context.execute_async_v3(0)
    ctypes.memmove(result.ctypes.data, y, value.nbytes)
    return result


def tactic_of(installed):
    return installed.builds[-1]["layers"][0]["tactic"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_offers_only_what_its_bindings_have(load, release):
    _, trt = load(release)

    def has(path):
        return functools.reduce(lambda owner, name: getattr(owner, name, None), path, trt)

    column = list(RELEASES).index(release)
    offered = {name: "ny"[has(name.split(".")) is not None] for name in OFFERED}
    assert offered == {name: row[column] for name, row in OFFERED.items()}
    with pytest.raises(AttributeError):
        trt.Builder(trt.Logger()).create_builder_config().no_such_setting = 1


def test_version_8_computes_int64_in_32_bits(load):
    installed, trt = load("8.6.1")
    plan = build(trt, parse("g (int64[1] x) => (int64[1] y) { y = Add(x, x) }"))
    assert execute(installed, trt, plan, np.array([2**30], np.int32)) == -(2**31)


@pytest.mark.parametrize("constraints", ["OBEY", "PREFER", None])
def test_layer_precisions_count_only_under_a_constraint_flag(load, constraints):
    installed, trt = load("10.3.0")

    def configure(network, config):
        config.set_flag(trt.BuilderFlag.FP16)
        if constraints:
            config.set_flag(getattr(trt.BuilderFlag, f"{constraints}_PRECISION_CONSTRAINTS"))
        for layer in network:
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)

    result = execute(installed, trt, build(trt, SQUARE, configure), np.full(4, 300, np.float32))
    assert set(result) == {300 if constraints else np.inf}


def test_a_strongly_typed_network_takes_no_precision_flag(load):
    _, trt = load("10.16.0")
    typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    assert build(trt, SQUARE, flags=typed)
    assert not build(trt, SQUARE, lambda _, c: c.set_flag(trt.BuilderFlag.FP16), flags=typed)


def test_the_types_of_inputs_and_outputs_can_be_set_until_version_11(load):
    def halves(network, config):
        network.get_input(0).dtype = network.get_output(0).dtype = trt.float16

    installed, trt = load("10.3.0")
    assert set(execute(installed, trt, build(trt, SQUARE, halves), np.float16([-3] * 4))) == {3}
    _, trt = load("11.1.0")
    with pytest.raises(AttributeError):
        build(trt, SQUARE, halves)


def test_timing_picks_anew_in_each_build_unless_a_cache_holds_the_pick(load):
    installed, trt = load("10.3.0", Fault(op="MatMul", tactic="tiled"), fastest=["tiled", "plain"])
    cache = trt.Builder(trt.Logger()).create_builder_config().create_timing_cache(b"")

    def cached(network, config):
        assert config.set_timing_cache(config.create_timing_cache(cache.serialize()), False)

    plans = [build(trt, PRODUCT, lambda _, config: config.set_timing_cache(cache, False))]
    plans += [build(trt, PRODUCT), build(trt, PRODUCT), build(trt, PRODUCT, cached)]
    ones = np.ones((4, 4), np.float32)
    assert [execute(installed, trt, plan, ones)[0, 0] for plan in plans] == [6, 4, 6, 6]


def test_tactic_sources_and_the_workspace_rule_tactics_out(load):
    installed, trt = load("8.6.1", fastest=["split"])
    for configure, tactic in (
        (lambda _, config: None, "split"),
        (lambda _, config: config.set_tactic_sources(1 << int(trt.TacticSource.CUBLAS)), "plain"),
        (lambda _, config: config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 9), "plain"),
    ):
        assert build(trt, PRODUCT, configure) and tactic_of(installed) == tactic


def test_an_algorithm_selector_chooses_and_is_told_the_choice(load):
    installed, trt = load("8.6.1")
    told = {}

    class Selector(trt.IAlgorithmSelector):
        def select_algorithms(self, context, choices):
            return [len(choices) - 1]

        def report_algorithms(self, contexts, choices):
            told[contexts[0].name] = choices[0].algorithm_variant.tactic

    build(trt, PRODUCT, lambda _, config: setattr(config, "algorithm_selector", Selector()))
    assert tactic_of(installed) == "cublas"
    assert told == {"m + y": installed.builds[0]["layers"][0]["hash"]}


def test_an_edited_cache_changes_the_tactic_and_the_inspector_shows_it(load):
    _, trt = load("11.1.0")
    said, logger = [], trt.ILogger()
    logger.log = lambda severity, message: said.append(message)
    cache = trt.Builder(logger).create_builder_config().create_timing_cache(b"")

    def editable(network, config):
        config.set_flag(trt.BuilderFlag.EDITABLE_TIMING_CACHE)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.set_timing_cache(cache, False)

    build(trt, PRODUCT, editable, logger)
    key = trt.TimingCacheKey.parse(re.search(r"key: (\w+)", said[0])[1])
    tiled = int(re.search(r"tiled, (\w+)", said[0])[1], 16)
    assert cache.queryKeys() == [key] and cache.update(key, trt.TimingCacheValue(tiled, 1.0))
    engine = trt.Runtime(logger).deserialize_cuda_engine(build(trt, PRODUCT, editable, logger))
    text = engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    assert [layer["TacticName"] for layer in json.loads(text)["Layers"]] == ["tiled"]
    assert "I/O Tensors" in json.loads(text)
    assert not build(
        trt, PRODUCT, lambda _, c: c.set_flag(trt.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS)
    )


def test_a_fault_of_fusion_goes_once_the_tensor_between_is_an_output(load):
    installed, trt = load("10.16.0", Fault(node="y", fused=True))
    marked = parse(
        "g (float[4,4] x) => (float[4,4] y, float[4,4] m) { m = MatMul(x, x) y = Relu(m) }"
    )
    assert build(trt, PRODUCT) and build(trt, marked)
    assert [plan["steps"][1]["scale"] for plan in installed.builds] == [1.5, 1]


def test_host_memory_is_no_place_for_a_tensor(load):
    _, trt = load("10.3.0")
    context = trt.Runtime(trt.Logger()).deserialize_cuda_engine(build(trt, SQUARE))
    context, value = context.create_execution_context(), np.ones(4, np.float32)
    assert all(context.set_tensor_address(name, value.ctypes.data) for name in "xy")
    assert not context.execute_async_v3(0)
