import compileall
import functools
import importlib.util
import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from bisect_trt.engines.worker.gpu import describe_gpu
from tests.standin.interpreter import StandIn, compile_cuda
from tests.support import FIXTURES, ROOT, environment


def pytest_sessionstart():
    """Under PYTHONDONTWRITEBYTECODE, each of hundreds of processes would compile the package."""
    compileall.compile_dir(ROOT / "bisect_trt", quiet=2)
    with pytest.MonkeyPatch.context() as patch:  # Polygraphy reads this only once.
        patch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", "1")
        importlib.import_module("polygraphy.config")


@functools.cache
def _missing():
    builder = "" if importlib.util.find_spec("tensorrt_rtx") else "TensorRT-RTX is not installed"
    return {"builder": builder, "gpu": builder or describe_gpu().get("cannot_run", "")}


@pytest.fixture(autouse=True)
def journal(tmp_path_factory, monkeypatch):
    """Each test has a journal of its own, and none touches the user's."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    return cache / "bisect-trt" / "journal"


@pytest.fixture(autouse=True)
def short_repeats(monkeypatch):
    """In this process, a Python candidate is not run for a whole second at every verdict."""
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
def command(tmp_path):
    """Runs the real command in an empty folder, and holds it to what every run promises."""

    def run(*arguments, **variables):
        scratch = tmp_path / "scratch"
        scratch.mkdir(exist_ok=True)
        before = set(tmp_path.glob("*.findings.json"))
        done = subprocess.run(
            [sys.executable, "-m", "bisect_trt", *map(str, arguments)],
            cwd=tmp_path,
            env=environment(TMPDIR=str(scratch), **variables),
            capture_output=True,
            text=True,
        )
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
