"""Each way to write a quantised model: its pairs are found, undone exactly, and simulated truly."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType

from bisect_trt.graph.weights import all_tensors, embed, is_external
from bisect_trt.quantisation.blame import blame, measure
from bisect_trt.quantisation.repair import recovery_of, repairs
from bisect_trt.quantisation.symmetric import asymmetric, made_symmetric
from fixtures.builder import Builder
from fixtures.quantised import quantise, transformer
from tests.quantisation.support import (
    by_onnx_runtime,
    chain,
    draws,
    error_between,
    finished,
    residual_network,
    study_of,
)


def renamed(model):
    """Nothing is left to match by but structure and values."""
    names, graph = {}, model.graph
    for place, node in enumerate(graph.node):
        node.name = f"n{place}"
        for group in (node.input, node.output):
            group[:] = [name and names.setdefault(name, f"t{len(names)}") for name in group]
    for value in (*graph.initializer, *graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    graph.ClearField("value_info")
    return model


def deployed(study, plan):
    model = study.variants.to_deploy(plan)
    for tensor in filter(is_external, all_tensors(model.graph)):
        embed(tensor, study.variants.folder)
    onnx.checker.check_model(model, full_check=True)
    return model


def in_blocks(model, smooth=False):
    """INT4 weights in blocks of 16 rows. `smooth` moves a factor from each row to the input."""
    result = onnx.ModelProto.FromString(model.SerializeToString())
    graph, nodes = result.graph, []
    for node, tensor in zip(model.graph.node, model.graph.initializer, strict=True):
        factors = np.geomspace(0.9, 1.1, 64, dtype="f") if smooth else np.ones(64, "f")
        blocks = (numpy_helper.to_array(tensor) / factors[:, None]).reshape(4, 16, 64)
        scale = np.abs(blocks).max(1) / 7
        codes = np.rint(blocks / scale[:, None]).reshape(64, 64).astype(ml_dtypes.int4)
        c, s, f, w, x = (f"{node.name}_{end}" for end in "csfwx")
        graph.initializer.extend(map(numpy_helper.from_array, (codes, scale, factors), (c, s, f)))
        nodes += [
            helper.make_node("DequantizeLinear", [c, s], [w], w, axis=0, block_size=16),
            helper.make_node("Mul", [node.input[0], f], [x], x),
            helper.make_node("MatMul", [x, w], node.output, node.name),
        ]
    del graph.node[:], graph.initializer[:3]
    graph.node.extend(nodes)
    return result


def looked_up():
    b = Builder(opset=17)
    positions = b.op("Gather", b.random(32, 64), np.arange(16), name="positions")
    shifted = b.op("Add", b.input("x", (16, 64)), positions)
    return finished(b, b.op("MatMul", shifted, b.random(64, 64))), draws(b, 16, 64)


def on_ort(make, **options):
    def both(folder):
        model, samples = make()
        return by_onnx_runtime(folder, model, samples, **options), model, samples

    return both


def on_chain(convert):
    return lambda folder: (convert(*chain()), *chain())


FORMATS = {
    "ONNX Runtime's defaults": on_ort(residual_network),
    "unsigned": on_ort(residual_network, activation_type=QuantType.QUInt8, per_channel=True),
    "a pair for each reader": on_ort(residual_network, extra_options={"DedicatedQDQPair": True}),
    "a table of positions": on_ort(looked_up),
    "FP8": on_chain(lambda model, samples: quantise(model, samples, ml_dtypes.float8_e4m3fn)),
    "INT4": on_chain(lambda model, samples: in_blocks(model)),
    "INT4 after AWQ": on_chain(lambda model, samples: in_blocks(model, smooth=True)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_loss_is_measured_undone_and_halved_whatever_the_names(tmp_path, name):
    model, original, samples = FORMATS[name](tmp_path)
    error = error_between(model, original, samples)
    study = study_of(tmp_path, model, renamed(original), samples, error / 2)
    cost = blame(study, measure(study))
    assert cost.error == pytest.approx(error, rel=0.02) and not cost.uncounted
    assert cost.floor < 1e-5 and cost.remaining <= error / 2

    original = FORMATS[name](tmp_path)[1]
    assert error_between(deployed(study, dict.fromkeys(study.counted)), original, samples) < 1e-5
    repair = next(repairs(study))
    after = error_between(deployed(study, repair.plan), original, samples)
    assert after == pytest.approx(repair.loss.error, rel=0.05, abs=1e-5) and after <= error / 2


@pytest.mark.parametrize("name", list(FORMATS)[:3])
@pytest.mark.parametrize("known", [True, False], ids=["float model", "no float model"])
def test_symmetric_scales_bring_back_the_relu_that_a_zero_point_stood_for(tmp_path, name, known):
    model, original, samples = FORMATS[name](tmp_path)
    study = made_symmetric(study_of(tmp_path, model, original if known else None, samples))
    assert not asymmetric(study) and {q.grid.dtype.name for q in study.quantisers} == {"int8"}
    before, after = (error_between(m, original, samples) for m in (model, deployed(study, {})))
    assert after < 2.5 * before and study.loss({}, study.everything).error < 2.5 * before


def test_model_optimizers_own_fp8_operators_count_as_the_standard_ones(tmp_path):
    original, samples = chain()
    model = quantise(original, samples, ml_dtypes.float8_e4m3fn, {"first": 0.05}, per_channel=False)
    error = error_between(model, original, samples)
    model.opset_import.add(domain="trt", version=1)
    for node in (node for node in model.graph.node if node.op_type != "MatMul"):
        node.op_type, node.domain = f"TRT_FP8{node.op_type}", "trt"
        del node.input[2]
    study = study_of(tmp_path, model, original, samples, 0.15)
    cost = blame(study, measure(study))
    assert cost.error == pytest.approx(error, rel=0.01)
    assert [(q.name, q.cause) for q in cost.ranking if q.culprit] == [("first_q", "clipping")]


def test_quantising_again_without_the_nodes_to_exclude_meets_the_limit(tmp_path):
    original, samples = chain(lambda weights: weights[1].put(0, 20.0) or weights[2][0].fill(0))
    model = by_onnx_runtime(tmp_path, original, samples)
    study = study_of(tmp_path, model, original, samples, 0.05)
    cost = blame(study, measure(study))
    again = by_onnx_runtime(tmp_path, original, samples, nodes_to_exclude=list(cost.exclude))
    assert cost.error > 0.2 and "first" not in cost.exclude
    assert error_between(again, original, samples) < 0.05


def test_a_layer_in_float_loses_both_its_quantisers_and_no_pair_is_left_idle(tmp_path):
    original, samples = transformer(blocks=1)
    model = quantise(original, samples)
    study = study_of(
        tmp_path, model, original, samples, 0.8 * error_between(model, original, samples)
    )
    repair = next(repairs(study))
    graph, recovery = deployed(study, repair.plan).graph, recovery_of(study, repair)
    restored = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    fed = {node.name: [name in restored for name in node.input] for node in graph.node}
    assert 0 < recovery.layers_left == sum(all(each) for each in fed.values()) < recovery.layers
    assert not any(fed[name][1] for name in recovery.float_layers)
