import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from bisect_trt.errors import InputError
from bisect_trt.sweep import record
from bisect_trt.sweep.plan import Row, read_plan
from fixtures.builder import Builder
from fixtures.faults import reversed_norm
from tests.support import FIXTURES, ROOT, environment, parse, patched_python

ON_ORT = "--flags=--candidate onnxruntime --no-journal"
HEALTHY = "g (float[2,3] x) => (float[2,3] y) { y = Tanh(x) }"


def verdicts(path):
    return {entry.row.model: entry.verdict for entry in record.load(path).entries}


def save_faulty(path):
    """The fault of `fixtures/sign_flip`, with no healthy nodes to search through."""
    b = Builder()
    hidden = b.op("Tanh", b.input("x", (2, 6, 16)))
    onnx.save(b.model(b.op("Neg", reversed_norm(b, hidden, 16))), path)


@pytest.fixture
def zoo(tmp_path):
    (tmp_path / "zoo").mkdir()
    onnx.save(parse(HEALTHY), tmp_path / "zoo/healthy.onnx")
    return tmp_path / "zoo"


def test_one_table_groups_faults_and_a_bad_model_costs_its_own_row(command, zoo, tmp_path):
    for name in ("a", "b <&\x1b>"):
        (zoo / name).mkdir()
        save_faulty(zoo / name / "model.onnx")
        shutil.copy(FIXTURES / "sign_flip/bug.npy", zoo / name)
    (zoo / "broken.onnx").write_text("not a model")
    result = command("sweep", zoo, ON_ORT, "--jobs", 2, "--junit", "junit.xml")
    sweep = record.load(tmp_path / "sweep.json")
    assert result.status == 1 and "2 diverge, 1 error, 1 agree" in result.text
    assert [entry.row.input for entry in sweep.entries][:1] == ["a/bug.npy"]
    assert [(group.pattern[:23], group.rows) for group in sweep.groups] == [
        ("wrong: ReduceMean > Sub", (0, 1))
    ]
    assert "not an ONNX model" in sweep.entries[2].summary and "\x1b" not in result.out
    cases = ElementTree.parse(tmp_path / "junit.xml").findall(".//testcase")
    assert [[child.tag for child in case] for case in cases] == [
        ["failure"],
        ["failure"],
        ["error"],
        [],
    ]
    assert "Proof" in cases[0][0].text


def test_only_what_changed_is_run_again_and_the_earlier_results_are_kept(command, zoo, tmp_path):
    save_faulty(zoo / "mended.onnx")
    onnx.save(parse(HEALTHY), zoo / "worsened.onnx")
    command("sweep", zoo, ON_ORT, "--jobs", 2)
    first = record.load(tmp_path / "sweep.json")

    (zoo / "worsened.onnx").write_bytes((zoo / "mended.onnx").read_bytes())
    onnx.save(parse(HEALTHY), zoo / "mended.onnx")
    result = command("sweep", zoo, ON_ORT, "--jobs", 2, "--compare", "sweep.json")
    second = record.load(tmp_path / "sweep.json")
    assert [entry.change for entry in second.entries] == ["unchanged", "fixed", "new"]
    assert second.entries[0].findings == first.entries[0].findings and "1 fixed" in result.text
    assert record.load(tmp_path / "sweep.earlier-1.json") == first


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_sweep_that_is_stopped_leaves_no_process_and_resumes(command, zoo, tmp_path, ending):
    onnx.save(parse(HEALTHY.replace("Tanh", "Sigmoid")), zoo / "slow.onnx")
    gate, pid = tmp_path / "gate", tmp_path / "pid"
    wait = f"""
        while b"Sigmoid" in model and not os.path.exists({str(gate)!r}):
            open({str(pid)!r}, "a").write(f"{{os.getpid()}} ")
            time.sleep(0.1)
    """
    arguments = ["sweep", zoo, ON_ORT, "--python", patched_python(tmp_path / "py", wait)]
    process = subprocess.Popen(
        [sys.executable, "-m", "bisect_trt", *arguments], cwd=tmp_path, env=environment()
    )
    until(lambda: pid.exists() and pid.read_text() and (tmp_path / "sweep.json").exists())
    process.send_signal(ending)
    process.wait(120)
    until(lambda: not os.path.exists(f"/proc/{pid.read_text().split()[0]}/cwd"))
    (before,) = record.load(tmp_path / "sweep.json").entries

    gate.touch()
    assert command(*arguments).status == 0
    assert record.load(tmp_path / "sweep.json").entries[0] == before


def until(condition, seconds=120):
    due = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < due
        time.sleep(0.1)


def test_on_two_ray_nodes_the_loss_of_one_costs_no_row(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps Ray on the loopback.
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    clusters = pytest.importorskip("ray.cluster_utils")
    for number in range(3):
        onnx.save(parse(HEALTHY), zoo / f"more{number}.onnx")
    gate, log = tmp_path / "gate", tmp_path / "log"
    wait = f"""
        open({str(log)!r}, "a").write(os.environ["NODE"] + os.environ["CUDA_VISIBLE_DEVICES"] + " ")
        while not os.path.exists({str(gate)!r}):
            time.sleep(0.1)
    """
    python = patched_python(tmp_path / "py", wait)
    size = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 80 << 20}
    size["node_ip_address"] = "127.0.0.1"
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    cluster, process = clusters.Cluster(), None
    try:
        cluster.add_node(
            **size, env_vars={"NODE": "head"}, _system_config=quick, include_dashboard=False
        )
        doomed = cluster.add_node(**size, env_vars={"NODE": "other"})
        arguments = ["sweep", zoo, ON_ORT, "--python", python, "--ray", cluster.address]
        process = subprocess.Popen([sys.executable, "-m", "bisect_trt", *arguments], cwd=tmp_path)
        until(lambda: log.exists() and {"head0", "other0"} == set(log.read_text().split()))
        assert (
            len(log.read_text().split()) == 2
        )  # One job to a GPU, though there are CPUs to spare.
        cluster.remove_node(doomed, allow_graceful=False)
        gate.touch()
        assert process.wait(240) == 0
    finally:
        if process is not None:
            process.kill()
        cluster.shutdown()
    assert list(verdicts(tmp_path / "sweep.json").values()) == ["agree"] * 4
    assert log.read_text().split().count("head0") == 4


def test_an_address_where_no_cluster_listens_is_refused_at_once(command, zoo):
    pytest.importorskip("ray")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = command("sweep", zoo, "--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert result.status == 3 and "Check the address" in result.err


def test_a_toml_file_gives_every_combination(zoo):
    np.save(zoo / "healthy.npy", np.zeros((2, 3)))
    text = """
        precisions = ["as-is", "fp16"]
        pythons = ["old/python", "new/python"]
        flags = ["--no-tf32"]
        [[model]]
        path = "*.onnx"
        [[model]]
        path = "other.onnx"
        inputs = ["a.npy", "b.npy"]
        precisions = ["bf16"]
        profiles = [{min = "x:1x3", max = "x:8x3"}, {opt = "x:2x3"}]
    """
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (zoo / "s.toml").write_text(text, encoding, newline="\r\n")
        rows = read_plan(zoo / "s.toml", [], [], []).rows
        assert len(rows) == 2 * 2 + 2 * 2 * 2
        assert rows[0] == Row(
            "healthy.onnx", "healthy.npy", python="old/python", flags=("--no-tf32",)
        )
        assert rows[-1].arguments() == (
            ["--input=b.npy", "--python=new/python", "--bf16", "--opt-shapes=x:2x3", "--no-tf32"]
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path = ", "not valid TOML"),
        ("", r"no \[\[model\]\]"),
        ("[[model]]\nfile = 'a'", "needs `path`"),
        ("[[model]]\npath = 'a'\ninput = ['b']", "unknown key `input`"),
        ("[[model]]\npath = 'a'\ninputs = 'b'", "list of text"),
        ("precisions = ['int8']\n[[model]]\npath = 'a'", "not one of"),
        ("[[model]]\npath = 'a'\nprofiles = [{least = 'x:1'}]", "min, opt and max"),
        ("[[model]]\npath = 'a'\nflags = ['--json=x']", "flags are not valid"),
        ("[[model]]\npath = 'none/*.onnx'", "No model"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_anything_runs(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_plan(tmp_path / "s.toml", [], [], [])


@pytest.mark.parametrize("flag", ["--json", "--junit"])
def test_a_file_of_the_users_is_not_replaced(command, zoo, tmp_path, flag):
    (tmp_path / "mine").write_text("{}")
    assert command("sweep", zoo, ON_ORT, flag, "mine").status == 2
    assert (tmp_path / "mine").read_text() == "{}"


def test_a_sweep_stored_by_a_release_opens_whole():
    for name in ("331d4b1.json", "version-1.json"):
        path = ROOT / "tests/stored/sweeps" / name
        stored, sweep = json.loads(path.read_text()), record.load(path)
        assert [e["summary"] for e in stored["entries"]] == [e.summary for e in sweep.entries]
    assert sweep.groups and sweep.entries[sweep.groups[0].rows[0]].findings.findings[0].proven
