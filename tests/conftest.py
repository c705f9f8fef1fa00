import compileall
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from bisect_trt.engines.worker.gpu import describe_gpu
from tests.forked import run_command
from tests.standin.interpreter import StandIn, compile_cuda
from tests.support import FIXTURES, ROOT, environment


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each of hundreds of processes would compile the package."""
    compileall.compile_dir(ROOT / "bisect_trt", quiet=2)
    # The tests' arrays are tiny, and threads that each process starts for them only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with pytest.MonkeyPatch.context() as patch:  # Polygraphy reads this only once.
        patch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
        importlib.import_module("polygraphy.config")


@functools.cache
def _missing():
    builder = "" if importlib.util.find_spec("tensorrt_rtx") else "TensorRT-RTX is not installed"
    return {"builder": builder, "gpu": builder or describe_gpu().get("cannot_run", "")}


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    """`mktemp` lists all its earlier folders each time, which is too slow to do for every test."""
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def journal(caches, monkeypatch):
    """Each test has a journal of its own, and none touches the user's."""
    cache = Path(tempfile.mkdtemp(dir=caches))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    return cache / "bisect-trt" / "journal"


@pytest.fixture(autouse=True)
def short_repeats(monkeypatch):
    """Here and in forked commands, an engine is not run for a whole second at every verdict."""
    monkeypatch.setattr("bisect_trt.thresholds.REPEAT_SECONDS", 0.01)


def pytest_runtest_setup(item):
    for marker, reason in _missing().items():
        if reason and item.get_closest_marker(marker):
            pytest.skip(reason)


@dataclass
class Result:
    status: int
    out: str
    err: str
    json: dict | None

    @property
    def finding(self):
        (only,) = self.json["findings"]
        return only

    @property
    def named(self):
        return [[node["name"] for node in found["nodes"]] for found in self.json["findings"]]

    @property
    def text(self):
        return " ".join(self.out.split())


@pytest.fixture
def command(tmp_path, request):
    """Runs the real command in an empty folder, and holds it to what every run promises.

    It is forked, for speed. With variables of its own, or on a GPU, it starts as a user's does.
    """
    on_a_gpu = request.node.get_closest_marker("gpu")

    def run(*arguments, **variables):
        scratch = tmp_path / "scratch"
        scratch.mkdir(exist_ok=True)
        before = set(tmp_path.glob("*.findings.json"))
        words, whole = list(map(str, arguments)), environment(TMPDIR=str(scratch), **variables)
        if variables or on_a_gpu or sys.platform != "linux":
            line = [sys.executable, "-m", "bisect_trt", *words]
            done = subprocess.run(line, cwd=tmp_path, env=whole, capture_output=True, text=True)
        else:
            done = run_command(words, tmp_path, whole)
        assert "Traceback" not in done.stderr, done.stderr
        assert not list(scratch.glob("bisect-trt-*"))
        saved = [json.loads(p.read_text()) for p in set(tmp_path.glob("*.findings.json")) - before]
        return Result(done.returncode, done.stdout, done.stderr, saved[0] if saved else None)

    return run


@pytest.fixture
def run_fixture(command):
    def run(name, *flags, model="model"):
        folder = FIXTURES / name
        return command("run", folder / f"{model}.onnx", "--input", folder / "bug.npy", *flags)

    return run


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Makes an installation of the stand-in for classic TensorRT: `stand_in("10.3.0").python`."""
    if sys.platform != "linux":
        pytest.skip("the stand-in's CUDA library is for Linux")
    cuda = compile_cuda(tmp_path_factory.mktemp("cuda"))

    def make(release, **machine):
        return StandIn(tmp_path_factory.mktemp("tensorrt") / release, cuda, release, **machine)

    return make
