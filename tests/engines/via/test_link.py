"""The link and its files, through commands on this machine."""

import io
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from bisect_trt.core.options import split_words
from bisect_trt.engines.host import run_to_end
from bisect_trt.engines.via import files
from bisect_trt.engines.via.host import reach
from bisect_trt.engines.via.link import Link
from bisect_trt.engines.worker import wire
from bisect_trt.engines.worker.frames import DroppedError, Frames
from bisect_trt.errors import BisectError, InconclusiveError, InputError
from bisect_trt.sweep.plan import read_plan
from tests.engines.via.far_side import eventually, is_running
from tests.support import parse

WEIGHTS = np.random.default_rng(0).normal(size=(3, 300_000)).astype("f")


@pytest.fixture(scope="module")
def host(far):
    """It prints a banner first, as an NGC image does, and keeps a copy of all that it is sent."""
    (far / "tap").write_text(f'printf "== TensorRT ==\\n\\377"; tee {far}/sent | "$@"')
    with reach(f"env TMPDIR={far} sh {far}/tap", [sys.executable]) as reached:
        yield reached


def build(host, model, look, config=(), **named):
    request = {"model": str(model), "weights_folder": str(model.parent), "save_plan": "plan"}
    request.update({"engine_file": "", "timing_cache": "", **named})
    request["config"] = {"plugins": (), "timing_cache": "", **dict(config)}
    return host.exchange(request, look)


def with_weights(path, rows, **saving):
    """One weight is in a branch, and one in a Constant."""
    model = parse("""g (bool c) => (float[] y) { k = Constant<value = float {1}>()
        y = If(c) <then_branch = t () => (float[] p) { p = Add(k, inner) },
                   else_branch = e () => (float[] q) { q = Neg(outer) }> }""")
    outer, inner, constant = map(onnx.numpy_helper.from_array, rows, ("outer", "inner", "k"))
    model.graph.initializer.append(outer)
    model.graph.node[0].attribute[0].t.CopyFrom(constant)
    model.graph.node[1].attribute[0].g.initializer.append(inner)
    onnx.save(model, path, save_as_external_data=bool(saving), convert_attribute=True, **saving)
    return path


def test_a_weight_crosses_once_wherever_it_lies(host, far, tmp_path):
    (tmp_path / "sub").mkdir()
    forms = [
        with_weights(tmp_path / "inline.onnx", WEIGHTS),
        with_weights(tmp_path / "one.onnx", WEIGHTS[::-1], location="sub/one.data"),
        with_weights(tmp_path / "each.onnx", WEIGHTS[[1, 2, 0]], all_tensors_to_one_file=False),
    ]
    for model in forms:
        there = build(host, model, lambda request: {"seen": onnx.load(request["model"])})
        assert there["seen"] == onnx.load(model)
    sent = (far / "sent").read_bytes()
    assert [sent.count(row[at : at + 99].tobytes()) for row in WEIGHTS for at in (0, -100)] == [
        1
    ] * 6


def test_a_weights_file_that_is_written_again_is_sent_again(host, tmp_path):
    for value in (1, 2):
        (tmp_path / "m.data").unlink(missing_ok=True)
        rows = np.full((3, 2000 + value), value, "f")
        model = with_weights(tmp_path / "m.onnx", rows, location="m.data")
        there = build(host, model, lambda request: {"seen": onnx.load(request["model"])})
        assert there["seen"] == onnx.load(model)


def test_no_file_outside_the_models_folder_is_sent(host, far, tmp_path):
    (secret := tmp_path / "notes").write_bytes(b"not a weight " * 1000)
    (tmp_path / "m").mkdir()
    model = parse("g () => (float[] y) { y = Neg(w) }")
    for location in ("../notes", str(secret)):
        tensor = model.graph.initializer.add(name="w", dims=[2000], data_type=1, data_location=1)
        tensor.external_data.add(key="location", value=location)
    (path := tmp_path / "m/m.onnx").write_bytes(model.SerializeToString())
    build(host, path, lambda request: None)
    assert b"not a weight" not in (far / "sent").read_bytes()


def test_named_files_go_there_and_the_timing_cache_comes_back(host, far, tmp_path):
    for name in ("lib.so", "user.cache", "user.engine", "ours.timing"):
        (tmp_path / name).write_text(name)

    def look(request):
        config = request["config"]
        paths = [*config["plugins"], config["timing_cache"], request["engine_file"]]
        assert all(Path(path).is_relative_to(far) for path in (*paths, request["timing_cache"]))
        assert [Path(path).read_text() for path in paths] == [Path(path).name for path in paths]
        with open(request["timing_cache"], "a") as cache:
            cache.write(" and more")
        return {"plan": request["save_plan"]}

    config = {"plugins": (f"{tmp_path}/lib.so",), "timing_cache": f"{tmp_path}/user.cache"}
    named = {"engine_file": f"{tmp_path}/user.engine", "timing_cache": f"{tmp_path}/ours.timing"}
    model = with_weights(tmp_path / "m.onnx", WEIGHTS[:, :2])
    assert [build(host, model, look, config, **named) for _ in "12"] == [{"plan": ""}] * 2
    assert (tmp_path / "ours.timing").read_text() == "ours.timing and more and more"


def test_tensors_cross_both_ways_and_old_ones_are_dropped(host, far, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_PASSING_BYTES", 1 << 21)

    def echo(request):
        return {"tensors": wire.write(request["out"], wire.read(request["feeds"]))}

    def held():
        host.gpu()  # The agent takes calls in order.
        return sum(file.stat().st_size for file in far.glob("bisect*/**/*") if file.is_file())

    before = held()
    for shift in (1, 2, 3, 4, 1):
        feeds = {"a": WEIGHTS[0] + shift, "none": np.ones((0, 2)), "text": np.array(["é"], object)}
        request = {"feeds": wire.write(f"{tmp_path}/in", feeds), "out": f"{tmp_path}/out"}
        np.testing.assert_equal(wire.read(host.exchange(request, echo)["tensors"]), feeds)
    assert held() <= before + (1 << 21) and not list(tmp_path.iterdir())


def test_a_script_runs_there_with_the_files_beside_it(host, tmp_path):
    (tmp_path / "data").write_text("read")
    (tmp_path / "s.py").write_text("print(open(__file__[:-4] + 'data').read()); exit('why')")
    done = run_to_end(host, [host.python, f"{host.lend(tmp_path)}/s.py"])
    assert (done.returncode, done.stdout, done.stderr) == (1, "read\n", "why\n")


def test_a_byte_that_changes_on_the_way_drops_the_link():
    reading, writing = os.pipe()
    sender = Frames(io.BytesIO(), open(writing, "wb"), 600)  # noqa: SIM115
    sender.send({"number": 1}, b"\r\n")
    sender.close()
    with open(reading, "rb") as pipe:
        frame = pipe.read()
    assert Frames(io.BytesIO(frame), io.BytesIO(), 600).receive() == ({"number": 1}, b"\r\n")
    for changed in (frame[:-2] + b"\n\n", b"Welcome\n" + frame, frame[:-1]):
        with pytest.raises(DroppedError):
            Frames(io.BytesIO(changed), io.BytesIO(), 600).receive()


@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_an_agent_that_is_ended_leaves_nothing_beyond_the_next_run(tmp_path, name):
    via = f"env TMPDIR={tmp_path}"
    with reach(via, [sys.executable]) as reached:
        agent = int(run_to_end(reached, ["sh", "-c", "echo $PPID"]).stdout)
        os.kill(agent, getattr(signal, name))
        assert eventually(lambda: not is_running(agent))
        with pytest.raises(InconclusiveError, match="dropped"):
            reached.gpu()
    assert bool(list(tmp_path.iterdir())) == (name == "SIGKILL")
    Link(via, sys.executable).close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("via", "words"), [("absent", "Cannot start absent"), ("env 'a", "quotation"), (" ", "blank")]
)
def test_a_command_that_is_none_is_bad_input(via, words):
    with reach(via) as reached, pytest.raises(InputError, match=words):
        reached.platform()


@pytest.mark.parametrize(
    ("script", "changed"),
    [
        ("\"$@\" | sed -u 's/$/\\r/'", "line endings"),
        ("sed -u 's/$/\\r/' | \"$@\"", "line endings"),
        ("sed -u 's/\\r$//' | \"$@\" | sed -u 's/$/\\r/'", "line endings"),
        ("\"$@\" | sed -u 's/\\x00//'", "bytes"),
    ],
)
def test_a_command_that_changes_what_it_passes_is_refused_as_it_connects(tmp_path, script, changed):
    (tmp_path / "filter").write_text(script)
    with pytest.raises(InputError, match=f"changes the {changed}"):
        Link(f"sh {tmp_path}/filter", sys.executable)


@pytest.mark.parametrize(
    "via",
    [
        "KEY=hunter2 ssh board",
        "'sshpass -p hunter2 ssh board'",
        "env KEY=hunter2 false",
        "sh -c 'echo \"no login for $1\" >&2' sh me:hunter2@board",
        "sh -c 'echo \"${1#-p} is wrong\" >&2' sh -phunter2",
    ],
)
def test_no_error_quotes_the_commands_arguments(via):
    with pytest.raises(BisectError) as raised:
        Link(via, sys.executable)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("platform", "text", "words"),
    [
        ("win32", r'ssh -i C:\keys\id "\\host\a b\" #1', r"ssh|-i|C:\keys\id|\\host\a b\|#1"),
        ("linux", r"ssh -i a\ b 'c d' #1", "ssh|-i|a b|c d|#1"),
    ],
)
def test_a_backslash_is_a_paths_on_windows(monkeypatch, platform, text, words):
    monkeypatch.setattr("bisect_trt.core.options.sys", SimpleNamespace(platform=platform))
    assert split_words(text) == words.split("|")


@pytest.mark.parametrize("flags", ['["--via=env"]', '["--via", "env"]'])
def test_a_sweep_file_cannot_give_the_command(tmp_path, flags):
    (tmp_path / "zoo.toml").write_text(f'[[model]]\npath = "m.onnx"\nflags = {flags}')
    with pytest.raises(InputError, match="never taken from a file"):
        read_plan(tmp_path / "zoo.toml", [], [], [])
