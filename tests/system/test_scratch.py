import os
import shutil
import subprocess
import sys
import tempfile

import onnx
import pytest

from bisect_trt.system import scratch
from bisect_trt.system.scratch import scratch_folder
from tests.support import ON_ORT, environment, parse
from tests.sweep.support import execute

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses links and SIGKILL")
KILLED = """
import os
from bisect_trt.system.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "weights").touch()
    os.kill(os.getpid(), 9)
"""
KILLED_FIX = """
import onnx, os, pathlib
from bisect_trt.fix.write import staged
from bisect_trt.graph.index import Graph
with staged(Graph(onnx.load("m.onnx"), pathlib.Path()), [], pathlib.Path("out/fixed.onnx")):
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    subprocess.call([sys.executable, "-c", KILLED], env=environment(TMPDIR=str(tmp_path)))
    (folder,) = tmp_path.iterdir()
    return folder


def next_run():
    with scratch_folder():
        pass


def test_only_the_folder_of_a_dead_run_is_removed(left, tmp_path):
    shutil.copytree(left, tmp_path / "bisect-trt-copy")
    (tmp_path / "bisect-trt-checkout").mkdir()
    (left / "work/link").symlink_to(tmp_path / "bisect-trt-copy")
    with scratch_folder() as live:
        assert not left.exists()
        next_run()
        assert live.is_dir()
    assert sorted(os.listdir(tmp_path)) == ["bisect-trt-checkout", "bisect-trt-copy"]
    assert (tmp_path / "bisect-trt-copy/work/weights").exists()


def test_a_link_is_not_followed(left, tmp_path):
    left.symlink_to(left.rename(tmp_path / "kept"))
    next_run()
    assert (left / "work/weights").exists()


def test_another_users_folder_stays(left, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: left.stat().st_uid + 1)
    next_run()
    assert (left / "work/weights").exists()


def test_a_folder_that_is_not_locked_yet_stays(left, monkeypatch):
    lock = scratch._lock

    def late(file):
        monkeypatch.setattr(scratch, "_lock", lock)
        next_run()
        lock(file)

    next_run()
    monkeypatch.setattr(scratch, "_lock", late)
    with scratch_folder() as folder:
        assert sorted(os.listdir(folder.parent)) == ["lock", "work"]


def test_the_next_fix_removes_the_model_that_a_killed_one_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out/.bisect-trt-mine").mkdir(parents=True)
    onnx.save(parse("g (float[4] x) => (float[4] y) { y = Neg(x) }"), "m.onnx")
    subprocess.call([sys.executable, "-c", KILLED_FIX], env=environment())
    assert len(list(tmp_path.glob("out/.bisect-trt-*/work/fixed.onnx"))) == 1
    assert execute("fix", "m.onnx", *ON_ORT, "-o", "out/other.onnx") == 0
    assert os.listdir("out") == [".bisect-trt-mine"]
