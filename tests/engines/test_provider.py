"""ONNX Runtime's TensorRT providers: the options that they get, from a run and from a bundle."""

import json
import subprocess

import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import BuildConfig
from bisect_trt.engines.worker.provider_options import CLASSIC, RTX_LACKS, provider_options
from tests.support import parse, patched_python

# Takes the classic provider's place: notes its options, keeps a timing cache, and gets Tanh wrong.
PROVIDER = """
import json, onnx, pathlib
(name, given), _ = arguments[0]
cache = pathlib.Path(given.get("trt_timing_cache_path", os.environ["TMPDIR"]))
cache /= name + "_cache_sm86.timing"
picks = cache.read_text() if cache.exists() else ""
cache.write_text(picks + "+")
with open(os.environ["NOTES"], "a") as notes:
    print(json.dumps({**given, "picks": picks}), file=notes)
model = onnx.ModelProto.FromString(model)
for node in model.graph.node:
    node.op_type = {"Tanh": "Sinh"}.get(node.op_type, node.op_type)
model, arguments = model.SerializeToString(), [["CPUExecutionProvider"]]
(profile := pathlib.Path(os.environ["NOTES"] + ".json")).write_text("[]")
options.enable_profiling, real.end_profiling = False, lambda self: profile
real.get_providers = lambda self: [name] * ("NOT_LOADED" not in os.environ)
"""
EVERYTHING = BuildConfig().but(
    optimization_level=1,
    workspace_bytes=9,
    sparse_weights=True,
    plugins=("a.so", "b.so"),
    provider_options=(("trt_cuda_graph_enable", "1"), ("device_id", "1")),
)


def test_the_classic_providers_switches_are_true_and_never_1():
    assert provider_options(CLASSIC, EVERYTHING.flat(), "fp16", {}) == {
        "trt_fp16_enable": "True",
        "trt_sparsity_enable": "True",
        "trt_cuda_graph_enable": "True",
        "trt_builder_optimization_level": "1",
        "trt_max_workspace_size": "9",
        "trt_extra_plugin_lib_paths": "a.so;b.so",
        "device_id": "1",
    }


def test_the_rtx_provider_is_given_no_option_that_it_lacks():
    config = EVERYTHING.but(provider_options=()).flat()
    assert provider_options("NvTensorRTRTX", config, "", {}) == {"nv_max_workspace_size": "9"}
    assert set(RTX_LACKS) <= config.keys()


def test_builds_share_a_timing_cache_and_a_bundle_has_the_options(
    command, stand_in, tmp_path, monkeypatch
):
    if CLASSIC not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("this ONNX Runtime does not list the TensorRT provider")
    python = patched_python(tmp_path / "patched", PROVIDER)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in("10.3.0").cuda.parent))
    for name, value in {"STANDIN_GPUS": 1, "NOTES": tmp_path / "notes", "TMPDIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    onnx.save(parse("g (float[n,4] x) => (float[n,4] y) { y = Tanh(x) }"), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.full((2, 4), 2, np.float32))
    (tmp_path / "users.cache").write_text("theirs")
    flags = "--candidate onnxruntime-tensorrt --timing-cache users.cache --bundle b "
    flags += "--min-shapes x:1x4 --provider-option trt_profile_max_shapes=x:8x4 "
    flags += "--provider-option trt_fp16_enable=1"
    result = command("run", "m.onnx", "--input", "x.npy", "--python", python, *flags.split())
    assert result.named == [["y"]] and "verified by running" in result.text, result.out
    assert "Could not honour" not in result.text and "--fp16 set the builder flag" in result.text

    first, *later, script = map(json.loads, (tmp_path / "notes").read_text().splitlines())
    assert first["picks"] == (tmp_path / "users.cache").read_text() == "theirs"
    assert "theirs+" in [build["picks"] for build in later]
    assert script["trt_fp16_enable"] == first["trt_fp16_enable"] == "True"
    assert first["trt_profile_max_shapes"] == "x:8x4" and "trt_profile_max_shapes" in script

    monkeypatch.setenv("NOT_LOADED", "1")  # Then the CPU runs it, which says nothing of the bug.
    assert subprocess.run([python, tmp_path / "b/reproduce.py"]).returncode == 2
