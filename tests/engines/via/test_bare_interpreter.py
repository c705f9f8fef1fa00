"""An interpreter that has NumPy and TensorRT-RTX, and no Polygraphy that works."""

import warnings

import numpy as np
import onnx
import pytest

from bisect_trt.engines.discovery import choose_candidate, packages_of
from bisect_trt.engines.host import polygraphy_folder
from bisect_trt.engines.process import Worker
from tests.engines.via.far_side import TENSORRT_RTX, bare_python, hiding
from tests.support import parse


def test_a_worker_has_our_polygraphy_and_leaves_the_interpreter_as_it_was(tmp_path):
    python = bare_python(tmp_path / "env")
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "polygraphy.py").write_text("raise ImportError('too old')")
    (site / "tensorrt.py").touch()
    (site / "asking.py").write_text(
        "import importlib.util, polygraphy.logger\n"
        "class Adapter:\n"
        "    def __init__(self, channel, request): pass\n"
        "    def describe(self, request):\n"
        "        return {'from': polygraphy.__path__, 'onnx': importlib.util.find_spec('onnx')}\n"
        "ADAPTER = Adapter\n"
    )
    before = set(site.iterdir())
    worker = Worker(str(python), "asking", tmp_path, tmp_path / "log")
    reply = worker.call("describe", lambda stage: 120)
    worker.close()
    assert reply.result == {"from": [str(polygraphy_folder())], "onnx": None}
    (site / "polygraphy.py").rename(tmp_path / "gone")
    assert choose_candidate(None, str(python)) == "tensorrt"
    assert set(site.iterdir()) == before - {site / "polygraphy.py"}


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["python", "via"])
def test_it_proves_and_bundles_a_real_fault_and_passes_a_healthy_model(
    way, far, command, run_fixture, tmp_path, tmp_path_factory
):
    python = bare_python(far / way, *TENSORRT_RTX)
    assert not packages_of(str(python)).keys() & {"polygraphy", "onnxruntime", "onnxruntime-gpu"}
    flags = ["--python", python, "--workers", "1"]
    if way == "via":
        if (hide := hiding(far, tmp_path_factory.getbasetemp())) is None:
            warnings.warn("No mount namespace here: our files are not hidden.", stacklevel=1)
        flags += ["--via", hide or f"env -C / TMPDIR={far}"]

    wrong = run_fixture("group_norm", *flags, "--bundle", "b")
    assert (wrong.named, wrong.finding["proven"]) == ([["norm"]], True), wrong.out
    assert "verified by running" in wrong.text

    model = parse("g (float[4,64] x) => (float[4,64] y) { a = MatMul(x, w)  y = Relu(a) }")
    weight = np.random.default_rng(0).normal(size=(64, 64)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    healthy = command("run", "m.onnx", *flags).json
    assert healthy["verdict"] == "agree" and healthy["cost"]["runs"], healthy["summary"]
    assert healthy["environment"]["candidate"].startswith("tensorrt-rtx")
    assert not list(far.glob("bisect-trt-*"))
