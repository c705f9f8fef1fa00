"""Real Polygraphy and the real worker, on the stand-in for each release of classic TensorRT."""

import dataclasses
import functools
import json
import subprocess

import numpy as np
import onnx
import pytest

from bisect_trt.cli.self_test import check_behaviour
from bisect_trt.core.experiment import BuildConfig, Experiment, Span, Status
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.candidate import WorkerEngine
from bisect_trt.engines.engine import Build
from bisect_trt.engines.installation import Installation
from bisect_trt.session import doctor
from tests.standin.interpreter import RELEASES, Fault, build
from tests.support import parse, run_on_ort

MODEL = """g (float[4,8] x, int64[4] rows) => (float[4,8] y) {
    picked = Gather(x, rows)  soft = Softmax(picked)  y = Tanh(soft) }"""
FEEDS = {"x": np.linspace(-2, 2, 32, dtype=np.float32).reshape(4, 8), "rows": np.arange(4)[::-1]}
PRODUCT = parse("g (float[4,4] x) => (float[4,4] y) { y = MatMul(x, x) }")
ONES = Experiment(frozenset(), (), {"x": np.ones((4, 4), np.float32)})


@pytest.fixture(scope="module")
def workers(stand_in, tmp_path_factory):
    """For a release: its installation, a worker that is already up, and a scratch folder."""
    started = []

    @functools.cache
    def worker(release):
        installed, scratch = stand_in(release), tmp_path_factory.mktemp("scratch")
        engine = WorkerEngine("tensorrt", str(installed.python), scratch, scratch / "log", Budget())
        started.append(engine)
        return installed, engine, scratch

    yield worker
    for engine in started:
        engine.close()


@pytest.mark.parametrize("release", RELEASES)
def test_a_wrong_node_is_proven_bundled_and_fixed(stand_in, cli, tmp_path, monkeypatch, release):
    installed = stand_in(release).plant(Fault(op="Softmax"))
    onnx.save(model := parse(MODEL, 17), "m.onnx")
    np.savez("in.npz", **FEEDS)
    (tmp_path / "e.plan").write_bytes(build(installed.module(monkeypatch), model))

    status, said = cli(installed, "run m.onnx --input in.npz --engine e.plan --bundle b")
    (finding,) = json.loads((tmp_path / "m.findings.json").read_text())["findings"]
    assert (status, finding["kind"], finding["proven"]) == (1, "operator", True)
    assert [node["name"] for node in finding["nodes"]] == ["soft"]
    assert "wrong in the same way as our rebuild" in said and "verified by running" in said

    status, said = cli(installed, "fix m.onnx --input in.npz -o fixed.onnx")
    assert status == 0 and "rewrite soft" in said, said
    fixed = run_on_ort(onnx.load("fixed.onnx"), FEEDS)
    np.testing.assert_allclose(fixed, run_on_ort(model, FEEDS), rtol=1e-5)


def test_a_bundles_script_needs_no_polygraphy_and_runs_on_other_releases(stand_in, cli):
    """With what is hardest to feed: a shape tensor, INT64, two profiles and a builder flag."""
    text = """g (float[n,4] x, int64[2] size) => (float[a,b] y) {
        shaped = Reshape(x, size)  y = Tanh(shaped) }"""
    onnx.save(parse(text, 17), "m.onnx")
    np.savez("in.npz", x=FEEDS["x"].reshape(8, 4), size=[2, 16])
    fault = Fault(op="Tanh", fused=True, precision="HALF")
    profiles = "--min-shapes x:1x4,size:2x2 --max-shapes x:4x4,size:2x8 "
    profiles += "--min-shapes x:8x4,size:2x16 --max-shapes x:9x4,size:2x18"
    line = f"run m.onnx --input in.npz --fp16 {profiles} --bundle b"
    assert "verified by running" in cli(stand_in("10.3.0").plant(fault), line)[1]

    def status(release, *faults):
        python = stand_in(release, without=["polygraphy"]).plant(*faults).python
        return subprocess.run([python, "b/reproduce.py"], capture_output=True).returncode

    assert [status("8.6.1", fault), status("10.16.0")] == [1, 0]


@pytest.mark.parametrize("release", RELEASES)
def test_the_self_test_passes(workers, release):
    installed, engine, scratch = workers(release)
    installed.plant()
    checks = {check.subject: check for check in check_behaviour(engine, scratch)}
    lacking = [check.subject for check in checks.values() if not check.passed]
    assert lacking == ["Parser errors"] * (release == "8.6.1"), checks
    assert ("Unfused tensors" in checks) == (release in ("10.16.0", "11.1.0"))
    assert ("Layer precisions" in checks) == (release != "11.1.0")
    assert checks["INT64"].detail.endswith("int32" if release == "8.6.1" else "int64")


def test_the_self_test_fails_where_the_engine_is_wrong(stand_in, cli):
    status, said = cli(stand_in("10.16.0").plant(Fault(op="Gather")), "doctor --self-test")
    assert status == 3 and said.count("FAIL") == 1 and "FAIL INT64: The tensor y is wrong" in said
    assert "ok Diagnosis: an overflow of FP16 is traced to its node" in said


@pytest.mark.parametrize(
    ("release", "machine", "status", "words"),
    [
        ("8.6.1", {}, 0, "is CUDA 11.8. ok tensorrt: 8.6.1 runs|no --strongly-typed or --bf16"),
        ("10.3.0", {"gpus": 0}, 3, "FAIL GPU|TensorRT 10.3.0 needs a GPU even to build"),
        ("11.1.0", {"driver": 12040}, 3, "999.1 for CUDA 12.4|Install tensorrt-cu12|error: 35"),
    ],
)
def test_doctor_says_what_it_found_and_what_follows(
    stand_in, cli, monkeypatch, release, machine, status, words
):
    real, passed = doctor._try, doctor.Checkup("ONNX Runtime", True, "not tried")
    monkeypatch.setattr(
        doctor, "_try", lambda *a, **k: real(*a, **k) if a[1] == "tensorrt" else passed
    )
    result, said = cli(stand_in(release, **machine), "doctor")
    assert result == status and all(part in said for part in words.split("|")), said


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        ({"runtime": "CUDA 12.9", "built_for": {"tensorrt": [12]}}, ""),
        ({"runtime": "CUDA 12.1", "built_for": {"tensorrt": [12, 13]}}, "Keep one."),
        ({"runtime": "CUDA 13.0"}, "older runtime first: `pip install nvidia-cuda-runtime-cu12`."),
        ({}, "on LD_LIBRARY_PATH, or run `pip install nvidia-cuda-runtime-cu12`."),
    ],
)
def test_only_a_cuda_that_the_driver_cannot_run_is_trouble(found, advice):
    trouble = Installation("T4", driver="CUDA 12.2", **found).trouble_with_cuda("tensorrt")
    assert trouble.endswith(advice) and bool(trouble) == bool(advice)


def test_a_release_says_which_settings_it_lacks(workers):
    config = BuildConfig("bf16", strongly_typed=True).but(optimization_level=0)
    lacking = [[n for n in config.flags() if n in workers(r)[1].info.lacks] for r in RELEASES]
    assert lacking == [["bf16", "strongly_typed"], [], [], []]


def test_builds_share_their_picks_from_the_first_but_a_fresh_one_times_anew(workers, tmp_path):
    installed, engine, scratch = workers("10.3.0")
    installed.plant(fastest=["tiled", "plain", "split"])
    kept = tmp_path / "new journal" / "picks.timing"
    for experiment in (ONES, ONES, dataclasses.replace(ONES, build_repeat=1)):
        assert not engine.build(Build(PRODUCT, scratch, experiment, timing_cache=kept)).failed
    assert [plan["layers"][0]["tactic"] for plan in installed.builds] == ["tiled", "tiled", "split"]
    assert list(kept.parent.iterdir()) == [kept]


def test_the_users_timing_cache_is_obeyed_and_left_alone_or_else_refused(workers, tmp_path):
    installed, engine, scratch = workers("10.16.0")
    installed.plant(fastest=["split", "plain"])
    cache = tmp_path / "users.timing"
    engine.build(Build(PRODUCT, scratch, ONES, timing_cache=cache))
    before = cache.read_bytes()
    theirs = dataclasses.replace(ONES, config=BuildConfig(timing_cache=str(cache)))
    engine.build(Build(PRODUCT, scratch, theirs))
    assert installed.builds[-1]["layers"][0]["tactic"] == "split"
    assert list(tmp_path.iterdir()) == [cache] and cache.read_bytes() == before

    outcome = workers("11.1.0")[1].build(Build(PRODUCT, scratch, theirs))
    assert outcome.status is Status.HARNESS_ERROR and "cannot use the timing" in outcome.message


def test_version_8s_doc_strings_and_bindings_are_not_taken_for_names(workers):
    installed, engine, scratch = workers("8.6.1")
    installed.plant()
    model = parse("g (float[n] x) => (float[n] y) { a = Neg(x)  y = Exp(a) }", 17)
    model.graph.input[0].name = model.graph.node[0].input[0] = "x[0]"
    model.graph.node[0].doc_string = "model.py(7): forward\ntrain.py(9): [main]"
    profiles = tuple({"x[0]": Span(((n,),) * 3)} for n in (1, 2))
    experiment = Experiment(frozenset(), (), {"x[0]": np.ones(1, np.float32)}, profiles=profiles)
    built = engine.build(Build(model, scratch, experiment))
    assert [layer.nodes for layer in built.layers] == [("a", "y")], built.message
    assert list(built.types) == ["x[0]", "y"]
