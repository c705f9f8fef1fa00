"""Real faults of TensorRT-RTX 1.6, and healthy models, on a GPU."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

from bisect_trt.engines import standalone_script
from tests.support import FIXTURES, parse, run_on_ort

pytestmark = pytest.mark.gpu


def summary(result):
    return [
        (f["kind"], f["proven"], names)
        for f, names in zip(result.json["findings"], result.named, strict=True)
    ]


@pytest.mark.parametrize("flags", [[], ["--strategy", "binary"]])
def test_an_operator_that_is_wrong_alone_is_named_and_proven(run_fixture, flags):
    result = run_fixture("group_norm", *flags)
    assert summary(result) == [("operator", True, ["norm"])]
    assert result.json["cost"]["builds"] <= 10
    assert len(result.out.splitlines()) <= 40 and not result.json["warnings"]


def test_an_anonymous_bundle_of_it_is_verified(run_fixture):
    result = run_fixture("group_norm", "--bundle", "b", "--anonymize")
    assert summary(result) == [("operator", True, ["norm"])]
    assert "verified by running" in result.text
    assert len(result.out.splitlines()) <= 40 and not result.json["warnings"]


def test_a_fault_that_needs_real_data_says_what_is_special(run_fixture):
    result = run_fixture("large_logit")
    assert summary(result) == [("operator", True, ["log_sum"])]
    assert result.finding["only_on_given_input"] and "reaches 1" in result.finding["remarks"][0]


def test_two_faults_are_both_found(run_fixture):
    assert summary(run_fixture("two_faults")) == [
        ("operator", True, ["norm"]),
        ("operator", True, ["log_sum"]),
    ]


@pytest.mark.parametrize(
    ("name", "model", "flags"),
    [
        ("healthy_half", "model", []),
        ("healthy_mask", "model", []),
        ("extra_heads", "o1", []),
        ("sign_flip", "model", ["--fp16"]),
        ("sign_flip", "model", ["--bf16"]),
    ],
)
def test_a_healthy_model_agrees(run_fixture, name, model, flags):
    assert run_fixture(name, *flags, model=model).json["verdict"] == "agree"


@pytest.mark.parametrize("flags", [[], ["--good", FIXTURES / "extra_heads/o1.onnx"]])
def test_an_extra_output_that_corrupts_another_is_the_trigger(run_fixture, flags):
    result = run_fixture("extra_heads", *flags, model="o3")
    assert summary(result) == [("fusion", True, ["up1", "features", "pad", "up2"])]
    assert (result.finding["triggered_by"], result.finding["hidden_by"]) == (
        ["mask_out"],
        ["features_out"],
    )
    assert "image_out" in result.finding["affected_outputs"] and len(result.finding["fusion"]) == 2


def test_an_overflow_is_told_from_an_engine_fault(run_fixture):
    result = run_fixture("square_overflow")
    assert summary(result) == [("precision", True, ["square"])] and "65504" in result.text


def test_the_batch_size_at_which_a_fault_begins_is_found(run_fixture):
    result = run_fixture("batch_overflow", "--min-shapes", "x:1x6x16", "--max-shapes", "x:32x6x16")
    assert summary(result) == [("precision", True, ["energy"])]
    shapes = result.finding["shapes"]
    assert shapes["failing"]["x"][0] == shapes["passing"]["x"][0] + 1 > 2


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (
            """g (float[n,6] x, int64[2] size, float gain) => (float[] y, float[] none, float total)
            <int64[1] start = {0}> {
                scaled = Mul(x, gain)  y = Reshape(scaled, size)
                none = Slice(x, start, start, start)  total = ReduceMax<keepdims=0>(x) }""",
            "--min-shapes x:2x6,size:3x4 --max-shapes x:4x6,size:6x4 "
            "--min-shapes x:6x6,size:9x4 --max-shapes x:8x6,size:12x4",
        ),
        ("g (bfloat16[4,8] x) => (bfloat16[4,8] y) { a = Tanh(x)  y = Add(a, x) }", ""),
        (
            """g (float[16,16] x) => (float[16,16] y)
            <float s = {0.05}, int8 z = {0}, float8e4m3fn f = {0}> {
                q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  m = MatMul(d, d)
                q8 = QuantizeLinear(m, s, f)  d8 = DequantizeLinear(q8, s, f)
                y = MatMul(d8, d8) }""",
            "",
        ),
        ("g (float[4,8] x) => (float[4,8] y) { r = RandomNormalLike(x)  y = Add(r, x) }", ""),
    ],
    ids=["shape tensors, two profiles", "bf16", "int8 and fp8", "random"],
)
def test_unusual_tensors_are_compared(command, tmp_path, text, flags):
    onnx.save(parse(text), tmp_path / "m.onnx")
    result = command("run", "m.onnx", *flags.split())
    assert result.json["verdict"] == "agree", result.out


def test_an_engine_file_is_checked_against_the_rebuild(run_fixture, tmp_path):
    build = [
        sys.executable,
        "-c",
        "import sys; from polygraphy.tools import main; sys.exit(main())",
    ]
    convert = [
        "convert",
        FIXTURES / "group_norm/model.onnx",
        "--convert-to",
        "trt",
        "-o",
        tmp_path / "e.plan",
    ]
    subprocess.run(
        [*build, *convert], env={**os.environ, "POLYGRAPHY_USE_TENSORRT_RTX": "1"}, check=True
    )
    assert (
        "wrong in the same way as our rebuild"
        in run_fixture("group_norm", "--engine", "e.plan").text
    )


def test_the_commands_in_a_bundle_show_the_fault_with_polygraphy(run_fixture, tmp_path):
    run_fixture("large_logit", "--bundle", "b")
    line = next(
        t for t in (tmp_path / "b/README.md").read_text().splitlines() if "polygraphy run" in t
    )
    tool = f"{sys.executable} -c 'import sys; from polygraphy.tools import main; sys.exit(main())'"
    done = subprocess.run(
        line.replace("polygraphy", tool, 1),
        shell=True,
        cwd=tmp_path / "b",
        capture_output=True,
        text=True,
    )
    assert (
        done.returncode == 1
        and "FAILED" in done.stdout + done.stderr
        and "Pass Rate" in done.stdout + done.stderr
    )
    assert np.load(tmp_path / "b/inputs.npz").files


def test_onnxruntimes_tensorrt_provider_shows_the_same_fault(run_fixture):
    pytest.importorskip("onnxruntime_ep_nv_tensorrt_rtx")
    result = run_fixture("group_norm", "--candidate", "onnxruntime-tensorrt", "--bundle", "b")
    assert (
        summary(result) == [("operator", True, ["norm"])] and "verified by running" in result.text
    )


def test_that_provider_gets_a_profile_in_the_run_and_in_its_bundle(run_fixture, tmp_path):
    pytest.importorskip("onnxruntime_ep_nv_tensorrt_rtx")
    flags = "--candidate onnxruntime-tensorrt --min-shapes x:1x6x16 --max-shapes x:32x6x16"
    result = run_fixture("batch_overflow", *flags.split(), "--bundle", "b")
    assert summary(result) == [("precision", True, ["energy"])]
    assert "verified by running" in result.text
    settings = json.loads((tmp_path / "b/settings.json").read_text())
    assert "nv_profile_max_shapes" in settings["provider_options"]


@pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="this ONNX Runtime is built without CUDA",
)
def test_the_reference_on_cuda_finds_the_same_fault(run_fixture):
    result = run_fixture("group_norm", "--reference", "cuda")
    assert summary(result) == [("operator", True, ["norm"])]
    assert result.json["environment"]["reference"].endswith("(cuda)")


def test_a_bundles_script_feeds_and_reads_unusual_tensors_without_polygraphy(tmp_path):
    text = """g (float[n,6] x, int64[2] size, float gain) => (float[a,b] y, float[0,6] none)
        <int64[1] start = {0}> {
            scaled = Mul(x, gain)  y = Reshape(scaled, size)
            none = Slice(x, start, start, start) }"""
    onnx.save(parse(text), tmp_path / "model.onnx")
    shutil.copy(standalone_script.__file__, tmp_path / "reproduce.py")
    (tmp_path / "polygraphy.py").write_text("raise ImportError")
    x = np.arange(36, dtype=np.float32).reshape(6, 6)
    np.savez(tmp_path / "inputs.npz", x=x, size=[9, 4], gain=np.float32(2))
    np.savez(tmp_path / "expected.npz", y=2 * x.reshape(9, 4), none=x[:0])
    profiles = [{"x": [[n, 6]] * 3, "size": [[n * 6 // 4, 4]] * 3} for n in (2, 6)]
    settings = {"engine": "tensorrt-rtx", "builder": {"tf32": True}, "strongly_typed": False}
    settings |= {"workspace_bytes": None, "plugins": [], "dynamic_plugins": 0}
    settings |= {"profiles": profiles, "profile": 1, "by_name": {}, "timing_cache": ""}
    settings |= {"seconds": 0.0}
    settings |= {"build_only": False, "fails": False, "builds": 2, "runs": 2}
    settings |= {"timeout_seconds": 120, "atol": {"y": 0, "none": 0}}
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    done = subprocess.run(
        [sys.executable, tmp_path / "reproduce.py"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "No bug here." in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("flags", [[], ["--self-test"]], ids=["checks", "self-test"])
def test_doctor_passes(command, flags):
    result = command("doctor", *flags)
    assert result.status == 0, result.out


@pytest.mark.parametrize(
    ("name", "model", "flags", "change"),
    [
        ("two_faults", "model", [], "rewrite"),
        ("capital_einsum", "model", [], "lower-case"),
        ("extra_heads", "o3", [], "features_out"),
        ("unbuildable_output", "o3", [], "conv_out"),
        ("square_overflow", "model", [], "in FP32"),
        ("batch_overflow", "model", ["--minShapes=x:1x6x16", "--maxShapes=x:32x6x16"], "in FP32"),
    ],
)
def test_a_fixed_model_then_agrees(command, name, model, flags, change):
    flags = ["--input", FIXTURES / name / "bug.npy", *flags]
    result = command("fix", FIXTURES / name / f"{model}.onnx", *flags, "-o", "fixed.onnx")
    assert result.status == 0 and change in result.json["fix"]["changes"][0], result.out
    assert result.json["fix"]["latency_after"] > 0
    assert command("run", "fixed.onnx", *flags, "--no-journal").json["verdict"] == "agree"


def test_a_sweep_gives_each_row_the_gpu(command, tmp_path):
    shutil.copytree(FIXTURES / "group_norm", tmp_path / "zoo")
    result = command("sweep", "zoo")
    assert result.status == 1 and "wrong: GroupNormalization (1 row)" in result.text


def test_an_applications_outputs_are_told_apart(run_fixture, tmp_path):
    """ONNX Runtime plays the application, once with the channels of its input last."""
    model, x = FIXTURES / "extra_heads/o1.onnx", np.load(FIXTURES / "extra_heads/bug.npy")
    graph = onnx.load(model)
    for name, fed in (("right", x), ("last", np.moveaxis(x, 1, -1).reshape(x.shape))):
        np.save(tmp_path / name, run_on_ort(graph, {graph.graph.input[0].name: fed})[0])
    right = run_fixture("extra_heads", "--actual", "right.npy", model="o1").json
    assert (right["verdict"], right["actual"]["same_as_our_build"]) == ("agree", True)
    mistaken = run_fixture("extra_heads", "--actual", "last.npy", model="o1")
    assert summary(mistaken) == [("caller", True, [])] and mistaken.finding["cause"] == "layout"
