"""Workers that crash or hang, and a user who interrupts."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support import FIXTURES, ON_ORT, environment, patched_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script and signals")


def test_a_segfault_is_localised(run_fixture, tmp_path):
    python = patched_python(
        tmp_path / "p", "if b'Sqrt' in model: os.kill(os.getpid(), signal.SIGSEGV)"
    )
    result = run_fixture("sign_flip", *ON_ORT, "--python", python, "--bundle", "b")
    assert (result.status, result.json["verdict"], result.named) == (1, "fails", [["deviation"]])
    assert result.finding["proven"] and "SIGSEGV" in result.finding["message"]
    assert "verified by running" in result.text


def test_a_hang_is_localised(run_fixture, tmp_path):
    python = patched_python(tmp_path / "p", "if b'ReduceLogSumExp' in model: time.sleep(600)")
    result = run_fixture("large_logit", *ON_ORT, "--python", python, "--build-timeout", "2")
    assert (result.named, result.finding["cause"], result.finding["proven"]) == (
        [["log_sum"]],
        "timeout",
        True,
    )


def test_a_merely_slow_build_is_inconclusive(run_fixture, tmp_path):
    python = patched_python(tmp_path / "p", "if model.count(b'MatMul') > 5: time.sleep(600)")
    result = run_fixture("sign_flip", *ON_ORT, "--python", python, "--build-timeout", "2")
    assert (result.status, result.named) == (3, []) and "--build-timeout" in result.text


def test_running_out_of_memory_is_blamed_on_no_node(run_fixture, tmp_path):
    python = patched_python(
        tmp_path / "p", "if b'Sqrt' in model: raise MemoryError('std::bad_alloc')"
    )
    result = run_fixture("sign_flip", *ON_ORT, "--python", python)
    assert (result.status, result.named) == (3, []) and "out of memory" in result.text


def test_an_engine_that_fails_on_everything_is_blamed_on_no_node(run_fixture, tmp_path):
    python = patched_python(tmp_path / "p", "raise RuntimeError('driver mismatch')")
    result = run_fixture("sign_flip", *ON_ORT, "--python", python)
    assert (result.status, result.named) == (3, []) and "two-node model" in result.text


def test_what_an_engine_prints_goes_to_the_log(run_fixture, tmp_path):
    python = patched_python(tmp_path / "p", "os.write(1, b'{not json\\n')")
    result = run_fixture("healthy_mask", *ON_ORT, "--python", python)
    assert result.status == 0 and "not json" not in result.out + result.err
    assert "not json" in (tmp_path / "model.findings.log").read_text()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_saves_findings_and_leaves_nothing_behind(tmp_path, name):
    hook = "open('new', 'w').write(str(os.getpid())); os.rename('new', 'pid'); time.sleep(600)"
    python = patched_python(tmp_path / "p", hook)
    (scratch := tmp_path / "scratch").mkdir()
    model = FIXTURES / "sign_flip/model.onnx"
    process = subprocess.Popen(
        [sys.executable, "-m", "bisect_trt", "run", model, *ON_ORT, "--python", python],
        cwd=tmp_path,
        env=environment(TMPDIR=str(scratch)),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while not (tmp_path / "pid").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(getattr(signal, name))
    assert b"Traceback" not in process.communicate()[1] and process.returncode == 3
    saved = json.loads((tmp_path / "model.findings.json").read_text())
    assert (saved["complete"], saved["summary"]) == (False, "The run was interrupted.")
    assert not list(scratch.glob("bisect-trt-*"))
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
