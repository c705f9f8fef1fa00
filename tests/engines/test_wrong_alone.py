"""A node that is wrong behind a label that does not change is reported like any other finding."""

import json

import numpy as np
import onnx

from tests.diagnose.scripted import model_of, normal
from tests.standin.interpreter import Fault

MODEL = """g (float[12, 16] x) => (int64[12, 1] y) {
    m = MatMul(x, w)  z = MatMul(m, head)  y = ArgMax<axis = 1>(z) }"""
FLAGS = "model.onnx --input x.npy --candidate tensorrt --json found.json"


def test_it_gets_a_page_and_a_bundle_and_is_not_called_fixed(cli, stand_in, tmp_path):
    onnx.save(model_of(MODEL, w=(16, 16), head=(16, 5)), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", normal(12, 16))
    installed = stand_in("10.3.0").plant(Fault(node="m", scale=3))

    cli(installed, f"run {FLAGS} --html page.html --bundle bundle")
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["verdict"] == "diverge" and found["summary"].startswith("Built alone, m is wrong")
    assert "Built alone, m is wrong" in (tmp_path / "page.html").read_text()
    assert any("verified by running" in note for note in found["notes"])

    cli(installed, f"fix {FLAGS} -o fixed.onnx")
    assert json.loads((tmp_path / "found.json").read_text())["fix"]["status"] == "not fixed"
    assert not (tmp_path / "fixed.onnx").exists()
