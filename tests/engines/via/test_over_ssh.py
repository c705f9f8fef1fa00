"""Whole runs and single workers behind a real sshd."""

import contextlib
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import bisect_trt
from bisect_trt.cli.main import main
from bisect_trt.core.experiment import Experiment, Status
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.candidate import WorkerEngine
from bisect_trt.engines.engine import Build
from bisect_trt.engines.via import link
from bisect_trt.engines.via.host import reach
from bisect_trt.errors import InconclusiveError, InputError, UnfitError
from bisect_trt.session import doctor
from tests.engines.via.far_side import (
    TENSORRT_RTX,
    bare_onnxruntime,
    bare_python,
    eventually,
    hiding,
    is_running,
)
from tests.standin.interpreter import Fault, build
from tests.support import ON_ORT, named, parse

FEEDS = {"x": np.ones(2, np.float32)}
# ONNX Runtime's optimiser takes this for a layer normalisation, which has the other sign.
FLIPPED = """g (float[2,512] x) => (float[2,512] y) <float two = {2}, float tiny = {0.001}> {
    a = MatMul(x, w)  mean = ReduceMean<axes=[-1]>(a)  centre = Sub(mean, a)
    square = Pow(centre, two)  variance = ReduceMean<axes=[-1]>(square)  sum = Add(variance, tiny)
    root = Sqrt(sum)  divide = Div(centre, root)  scale = Mul(divide, g)  y = Add(scale, b) }"""


@pytest.fixture
def apart(ssh, far, tmp_path_factory, tmp_path, monkeypatch):
    """SSH to a side that sees none of our files, and whose own files we cannot see."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    hide = hiding(far, tmp_path_factory.getbasetemp())
    if hide is None:
        pytest.skip("this machine allows no mount namespace")
    return f"{ssh} {hide}"


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *arguments: main(list(map(str, arguments)))


@contextlib.contextmanager
def hanging_on_neg(via, tmp_path):
    """An engine that says its process number, and hangs, when it is to build a Neg."""
    hook = f"""if b'Neg' in model:
        open('{tmp_path}/new', 'w').write(str(os.getpid()))
        os.rename('{tmp_path}/new', '{tmp_path}/pid')
        time.sleep(600)"""
    python = str(bare_onnxruntime(tmp_path / "py", hook))
    with reach(via, [python]) as host:
        budget = Budget()
        engine = WorkerEngine("onnxruntime", python, tmp_path, tmp_path / "log", budget, host)

        def build(op_type, seconds=600):
            budget.build_timeout = seconds
            model = parse(f"g (float[2] x) => (float[2] y) {{ y = {op_type}(x) }}")
            return engine.build(Build(model, tmp_path, Experiment(frozenset(), ("y",), FEEDS)))

        yield build


@pytest.mark.builder
def test_the_real_builder_works_with_only_numpy_and_no_shared_files(apart, far, tmp_path):
    python = bare_python(far / "rtx", *TENSORRT_RTX)
    model = parse("g (float[64,64] x) => (float y) { a = MatMul(x, w)  y = Det(a) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="f"), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    looks = f"test -e {tmp_path} || test -e {bisect_trt.__file__} || echo neither"
    (far / "looks").write_text(f"{looks}\n{python} -c 'import polygraphy' || echo none")
    seen = subprocess.run([*apart.split(), "sh", far / "looks"], capture_output=True, text=True)
    assert seen.stdout.split() == ["neither", "none"]

    result = bisect_trt.run("m.onnx", via=apart, python=python)
    assert (result.verdict, named(result), result.findings[0].proven) == ("fails", [["y"]], True)
    assert result.environment["candidate"].startswith("tensorrt-rtx")


def test_a_dropped_run_blames_no_node_and_resumes_into_a_fix(apart, far, tmp_path, cli, capsys):
    model, random = parse(FLIPPED, 17), np.random.default_rng(0)
    weights = {"w": (512, 512), "g": (512,), "b": (512,)}
    weights = {name: random.normal(size=shape).astype("f") for name, shape in weights.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, n) for n, v in weights.items())
    onnx.save(model, "m.onnx")
    cut_at_the_seventh_build = f"""
        if len(built) == 7 and os.path.exists("{far}/cut"):
            os.remove("{far}/cut")
            os.kill(int(open("{far}/client").read()), 9)
            time.sleep(600)"""
    python = bare_onnxruntime(far / "ort", cut_at_the_seventh_build)
    (far / "cut").touch()
    Path("tap").write_text(f'echo $$ >{far}/client; exec "$@" < <(exec tee sent 2>&-)')
    flags = ("--via", f"bash tap {apart}", "--python", python)

    assert cli("run", "m.onnx", *ON_ORT, *flags, "--json", "cut.json") == 3
    cut = json.loads(Path("cut.json").read_text())
    assert (cut["verdict"], cut["findings"], cut["complete"]) == ("inconclusive", [], False)
    assert "dropped" in cut["summary"]

    assert cli("fix", "cut.json", *flags[2:], "-o", "fixed.onnx") == 2
    assert "--via, which is never taken from a file" in capsys.readouterr().err
    assert cli("fix", "cut.json", *flags, "-o", "fixed.onnx", "--json", "fixed.json") == 0
    fixed = json.loads(Path("fixed.json").read_text())
    assert fixed["cost"]["recalled"] >= 5 and fixed["fix"]["status"] == "fixed"
    assert "centre" in [node["name"] for node in fixed["findings"][0]["nodes"]]
    assert Path("sent").read_bytes().count(weights["w"][100].tobytes()) == 1


@pytest.fixture
def classic(ssh, far, stand_in, tmp_path, monkeypatch):
    """The stand-in for a Jetson's TensorRT, and the flags that reach it."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    installed = stand_in("10.3.0")
    via = f"{ssh} {hiding(far, tmp_path) or ''}"
    return installed, ("--via", via, "--python", installed.python)


def test_an_engine_file_is_checked_and_a_bundle_verified_there(classic, cli, capsys, monkeypatch):
    installed, flags = classic
    installed.plant(Fault(op="Softmax"))
    model = parse("g (float[4,8] x) => (float[4,8] y) { soft = Softmax(x)  y = Tanh(soft) }", 17)
    onnx.save(model, "m.onnx")
    Path("e.plan").write_bytes(build(installed.module(monkeypatch), model))
    assert cli("run", "m.onnx", "--engine", "e.plan", "--bundle", "b", *flags) == 1
    said = " ".join(capsys.readouterr().out.split())
    assert "wrong in the same way as our rebuild" in said and "verified by running" in said


def test_doctor_and_its_self_test_ask_the_other_side(classic, cli, capsys, monkeypatch):
    real, passed = doctor._try, doctor.Checkup("ONNX Runtime", True, "not tried")
    monkeypatch.setattr(doctor, "_try", lambda *a, **k: real(*a, **k) if k.get("via") else passed)
    assert cli("doctor", *classic[1]) == cli("doctor", "--self-test", *classic[1]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "its wheel is for CUDA 12" in said and "10.3.0 runs a tiny model" in said
    assert "ok Marks" in said and "ok Diagnosis" in said


def test_a_hung_worker_is_ended_and_replaced_and_nothing_is_left(ssh, far, tmp_path):
    with hanging_on_neg(ssh, tmp_path) as build:
        assert build("Abs").status is Status.BUILT
        assert build("Neg", seconds=1).status is Status.TIMEOUT
        assert eventually(lambda: not is_running((tmp_path / "pid").read_text()))
        assert build("Abs").status is Status.BUILT
        assert len(list(far.glob("tmp/bisect-trt-*"))) == 1
    assert not list(far.glob("tmp/*")) and not list(far.glob("home/.python*"))


def test_a_silent_link_is_no_timeout_and_the_other_side_tidies_up(ssh, far, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 5)
    (tmp_path / "tap").write_text(f'echo $$ >{tmp_path}/client; exec "$@"')

    def freeze():
        eventually((tmp_path / "pid").exists)
        os.kill(int((tmp_path / "client").read_text()), signal.SIGSTOP)

    with hanging_on_neg(f"sh {tmp_path}/tap {ssh}", tmp_path) as build:
        threading.Thread(target=freeze).start()
        with pytest.raises(InconclusiveError, match="nothing came through for 5 s"):
            build("Neg", seconds=3)
        assert eventually(lambda: not list(far.glob("tmp/*")))
        assert not is_running((tmp_path / "pid").read_text())
    assert not is_running((tmp_path / "client").read_text().strip())


def test_a_sweep_runs_there_and_keeps_its_rows(ssh, far, tmp_path, cli):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    python = bare_onnxruntime(far / "sweep", f"open('{far}/builds', 'a').write('.')")
    saved = tmp_path / "sweep.json"
    # Relative to where the command runs over there, and so no file of ours.
    flags = ("--via", f"{ssh} env -C {far}", "--python", python.relative_to(far), "--json", saved)
    sweep = ("sweep", tmp_path, "--flags=--candidate onnxruntime --no-journal", *flags)
    assert cli(*sweep) == 0
    (far / "builds").unlink()
    assert cli(*sweep) == 0 and not (far / "builds").exists()


@pytest.mark.parametrize(
    ("options", "python", "error", "words"),
    [
        ("", "/absent/python", UnfitError, "/absent/python: No such file"),
        ("-tt", "python3", InputError, "opens a terminal"),
        ("-n", "python3", UnfitError, "must pass standard input"),
    ],
)
def test_a_command_that_cannot_serve_says_why(ssh, far, options, python, error, words):
    python = python if "/" in python else str(bare_python(far / f"bare{options}"))
    via = ssh.replace("ssh ", f"ssh {options} ", 1)
    with reach(via, [python]) as host, pytest.raises(error, match=words):
        host.platform()
