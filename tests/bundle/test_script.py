"""What an engine prints, in a bundle's script and in the log, and the script's own errors."""

import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from bisect_trt.engines import standalone_script
from bisect_trt.engines.process import Worker
from tests.support import environment

SETTINGS = {"engine": "onnxruntime", "provider": "", "provider_options": {}, "plugins": []}
SETTINGS |= {"fails": True, "builds": 1, "runs": 1, "timeout_seconds": 60, "atol": {}}
ENGINE = r"""
import ctypes, os, time
SessionOptions = dict
def InferenceSession(*_, **__):
    ctypes.CDLL(None).printf(b"\x1b[31mbuffered\x1b[m\n")
    os.write(2, b"\x1b]0;title\x07last\x08 words")
    exec(os.environ["THEN"])
    raise RuntimeError("no \x1b[2Jnode")
"""
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script and libc")


@pytest.fixture
def script(tmp_path):
    shutil.copy(standalone_script.__file__, tmp_path / "reproduce.py")
    (tmp_path / "onnxruntime.py").write_text(ENGINE)
    (tmp_path / "model.onnx").touch()
    for name in ("inputs", "expected"):
        np.savez(tmp_path / name)

    def run(then="", without=None, **changes):
        (tmp_path / "settings.json").write_text(json.dumps(SETTINGS | changes))
        if without:
            (tmp_path / without).unlink()
        command = [sys.executable, tmp_path / "reproduce.py"]
        return subprocess.run(command, capture_output=True, text=True, env=environment(THEN=then))

    return run


def test_the_script_prints_plain_text(script):
    done = script()
    assert (done.returncode, done.stderr) == (1, "last words")
    assert sorted(done.stdout.splitlines()) == ["BUG: no node", "buffered"]


def test_a_crash_still_ends_it_and_loses_no_words(script):
    done = script("os.kill(os.getpid(), 9)")
    assert (done.returncode, done.stderr) == (-9, "last words")


@pytest.mark.parametrize(
    "how",
    [
        {"without": "model.onnx"},
        {"without": "settings.json"},
        {"builds": "many"},
        {"then": "time.sleep(60)", "fails": False, "timeout_seconds": 1},
    ],
    ids=str,
)
def test_an_error_of_its_own_is_no_bug(script, how):
    done = script(**how)
    assert done.returncode == 2 and "Cannot tell: " in done.stdout and "BUG" not in done.stdout


def test_only_text_is_kept():
    printed = "\x1b[1;33ma\x1b[0m\tb\x9b2J\r\x00\u202e é\x1bc\x1bP1\x1b\\\n\x1b".encode() + b"\xff"
    standalone_script.copy_plainly(io.BytesIO(printed), kept := io.BytesIO())
    assert kept.getvalue().decode() == "a\tb é\n\ufffd"


def test_the_log_has_a_dead_workers_last_words_in_plain_text(tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\nprintf '\\033[31mred\\007' >&2\n")
    python.chmod(0o755)
    worker = Worker(str(python), "adapter", tmp_path, tmp_path / "log")
    assert worker.call("describe", lambda stage: 60).died == "exit status 0"
    assert (tmp_path / "log").read_text() == "red"
