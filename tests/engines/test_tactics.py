"""Faults that follow the timing cache, on the stand-in for classic TensorRT."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import Layer
from bisect_trt.diagnose.explain.engine_file import layer_notes
from tests.standin.interpreter import Fault, build
from tests.support import parse

# The products differ in shape, so each has an entry of its own in a timing cache.
MODEL = """g (float[4,4] x, float[4,2] w) => (float[4,2] y, float[4,4] tap) {
    first = MatMul(x, x)  tap = Tanh(first)  soft = Softmax(tap)  y = MatMul(soft, w) }"""
RUN = "m.onnx -i in.npz"


@pytest.fixture
def model(cli):
    onnx.save(model := parse(MODEL, 17), "m.onnx")
    rng = np.random.default_rng(0)
    np.savez("in.npz", x=rng.random((4, 4), np.float32), w=rng.random((4, 2), np.float32))
    return model


def saved():
    return json.loads(Path("m.findings.json").read_text())


def tactics_from(installed, trt, model, cache):
    """What an application's build picks when it is given this file."""

    def configure(network, config):
        assert config.set_timing_cache(config.create_timing_cache(Path(cache).read_bytes()), False)

    build(trt, model, configure)
    return {layer["tactic"] for layer in installed.builds[-1]["layers"]}


def test_a_tactic_of_some_builds_is_named_for_the_guilty_layer_alone(stand_in, cli, model):
    fault, turns = Fault(node="y", tactic="tiled"), ["plain", "plain", "tiled"]
    installed = stand_in("11.1.0").plant(fault, fastest=turns)
    status, said = cli(installed, f"run {RUN} --rebuilds 4 --bundle b")
    (finding,) = saved()["findings"]
    assert (status, finding["kind"], finding["proven"]) == (1, "tactic", True), said
    (tactic,) = finding["tactics"]
    assert tactic["nodes"] == ["y"] and tactic["wrong"].startswith("tiled")
    assert (finding["rate"]["wrong"], finding["triggered_by"], finding["hidden_by"]) == (5, [], [])

    installed.plant(fault)  # Timing never picks it now, so only the bundle's cache can.
    assert subprocess.run([installed.python, "b/reproduce.py"], capture_output=True).returncode == 1
    assert "--timingCacheFile=bad.timing" in Path("b/README.md").read_text()


def build_as_a_user(trt, model):
    """Leaves e.plan and users.timing, and gives the second's bytes."""
    caches = []

    def configure(network, config):
        caches.append(config.create_timing_cache(b""))
        config.set_timing_cache(caches[0], False)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED

    Path("e.plan").write_bytes(build(trt, model, configure))
    Path("users.timing").write_bytes(cache := bytes(caches[0].serialize()))
    return cache


def test_a_build_that_fails_only_with_the_users_cache(stand_in, cli, model, monkeypatch):
    installed = stand_in("10.3.0").plant(fastest=["tiled"])
    build_as_a_user(installed.module(monkeypatch), model)
    installed.plant(Fault(node="y", tactic="tiled", refuses="Internal error"))
    status, said = cli(installed, f"run {RUN} --timing-cache users.timing --bundle b")
    assert status == 1 and "cannot build y with your timing cache" in said, said
    assert "tactic, timing cache, proven" in said and "verified by running" in said


def test_a_bad_cache_is_blamed_and_fix_writes_a_good_one(stand_in, cli, model, monkeypatch):
    fault = Fault(tactic="tiled")
    installed = stand_in("8.6.1").plant(fault, fastest=["tiled"])
    before = build_as_a_user(trt := installed.module(monkeypatch), model)

    status, said = cli(installed.plant(fault), f"fix {RUN} --timing-cache users.timing -o f.onnx")
    (finding,), fix = saved()["findings"], saved()["fix"]
    assert (finding["kind"], finding["cause"], finding["rate"]) == ("tactic", "timing cache", None)
    assert finding["proven"] and [t["nodes"] for t in finding["tactics"]] == [
        ["first", "tap"],
        ["y"],
    ]
    assert (status, fix["flags"]) == (0, ["--timingCacheFile=f.onnx.timing"]), said
    assert fix["before"][0]["error"] > 0.1 > fix["after"][0]["error"]
    assert len(installed.builds) < 40 and Path("users.timing").read_bytes() == before

    status, said = cli(installed, f"run {RUN} --engine e.plan")
    assert status == 3 and "For y your engine file has tiled" in said and "has plain" in said

    installed.plant(fault, fastest=["tiled"])
    assert tactics_from(installed, trt, onnx.load("f.onnx"), "f.onnx.timing") == {"plain"}


def test_a_bad_tactic_beside_a_steady_fault_is_named_and_both_are_fixed(stand_in, cli, model):
    faults = Fault(node="first", tactic="tiled"), Fault(op="Softmax")
    installed = stand_in("10.16.0").plant(*faults, fastest=["tiled", "tiled", "plain"])
    status, said = cli(installed, f"fix {RUN} -o f.onnx")
    found = [(f["kind"], [n["name"] for n in f["nodes"]]) for f in saved()["findings"]]
    assert found == [("tactic", ["first", "tap"]), ("operator", ["soft"])], said
    assert status == 0 and "rewrite soft" in said and Path("f.onnx.timing").exists(), said


def test_a_fault_in_several_places_makes_no_trigger_of_an_output(stand_in, cli):
    text = """g (float[4,4] x) => (float[4,4] y, float[4,4] side) {
        a = MatMul(x, x)  side = Neg(a)  b = Sigmoid(a)  c = Softmax(b)  y = MatMul(c, x) }"""
    onnx.save(parse(text, 17), "m.onnx")
    cli(stand_in("10.3.0").plant(Fault(op="MatMul")), "run m.onnx")
    findings = saved()["findings"]
    assert findings and not any(f["triggered_by"] or f["tactics"] for f in findings)


def test_an_engine_without_details_is_compared_by_its_layers_names():
    ours = [Layer("a + b", ("a", "b"), tactic="t"), Layer("c", ("c",), tactic="t")]
    assert list(layer_notes([Layer(name, ()) for name in ("a", "b", "c")], ours)) == [
        "Your engine file names no tactics: build it with --profilingVerbosity=detailed.",
        "Only your engine file has the layer a.",
        "Only your engine file has the layer b.",
        "Only our rebuild has the layer a + b.",
    ]
