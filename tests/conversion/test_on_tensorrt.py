"""Conversions on the real engine."""

import numpy as np
import onnx
import pytest

from tests.conversion.support import model_of, normal

pytestmark = pytest.mark.gpu


def fix(command, folder, model, samples, *flags):
    onnx.save(model, folder / "m.onnx")
    (folder / "samples").mkdir()
    for number, x in enumerate(samples):
        np.savez(folder / f"samples/{number}.npz", x=x)
    result = command("fix", "m.onnx", "-i", "samples", "--fp16", "-o", "f.onnx", *flags)
    print(result.out)
    assert result.json["fix"]["status"] == "fixed"
    return result.json


def holds_on(command, folder, x, limit):
    np.save(folder / "unseen.npy", x)
    flags = ("--float-model", "m.onnx", "--max-error", limit, "--json", "unseen.json")
    result = command("run", "f.onnx", "-i", "unseen.npy", *flags)
    print(result.out)
    return result.status == 0 and "On the engine" in result.text


def test_fp32_sums_meet_a_limit_that_fp16_sums_miss(command, tmp_path):
    text = """g (float[256,512] x) => (float[256,512] y) {
        h = MatMul(x, w)  y = LayerNormalization(h, gain) }"""
    model = model_of(text, w=normal(512, 512, scale=0.05), gain=np.ones(512, np.float32))
    samples = [normal(256, 512, seed=seed) for seed in (1, 2)]
    found = fix(command, tmp_path, model, samples, "--max-error", 6e-4)
    assert found["conversion"]["outputs"][0]["error"] > 6e-4
    assert "add up h in FP32" in found["fix"]["changes"]
    assert not found["fix"]["conversion"]["simulated"]


def test_a_scaled_product_may_give_more_than_fp16_holds(command, tmp_path):
    text = """g (float[256,512] x) => (float[256,512] y) {
        h = MatMul(x, w)  y = LayerNormalization(h, gain) }"""
    model = model_of(text, w=normal(512, 512, scale=1000), gain=np.ones(512, np.float32))
    found = fix(command, tmp_path, model, [normal(256, 512, seed=1)])
    assert [g["nodes"] for g in found["fix"]["float32_groups"] if g["how"] == "scaled"] == [["h"]]
    assert holds_on(command, tmp_path, normal(256, 512, scale=10, seed=2), 2e-3)


def test_a_scaled_product_may_read_more_than_fp16_holds(command, tmp_path):
    text = """g (float[256,512] x) => (float[256,512] y) {
        h = MatMul(x, w)  square = Mul(h, h)  last = MatMul(square, w)  y = Add(x, last) }"""
    model = model_of(text, w=normal(512, 512, scale=0.05))
    found = fix(command, tmp_path, model, [normal(256, 512, scale=35, seed=1)])
    groups = found["fix"]["float32_groups"]
    assert [group["nodes"] for group in groups if group["how"] == "scaled"] == [["last"]]
    assert holds_on(command, tmp_path, normal(256, 512, scale=100, seed=2), 4e-3)


def test_a_layer_norm_in_fp16_keeps_its_own_epsilon(command, tmp_path):
    text = """g (float[64,512] x) => (float[64,512] y) {
        h = MatMul(x, w)  y = LayerNormalization<epsilon = 1e-12>(h, gain) }"""
    model = model_of(text, w=normal(512, 512, scale=0.05), gain=np.ones(512, np.float32))
    fix(command, tmp_path, model, [normal(64, 512, seed=1)])
    padded = normal(64, 512, seed=2) * np.float32(np.arange(64) < 60)[:, None]
    assert holds_on(command, tmp_path, padded, 3e-3)
