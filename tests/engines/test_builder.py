"""The real TensorRT-RTX parser and builder, which need no GPU."""

import onnx
import pytest

from bisect_trt.engines.worker.gpu import describe_gpu
from tests.support import FIXTURES, parse

pytestmark = pytest.mark.builder
RTX = ("--candidate", "tensorrt-rtx")


def test_every_node_that_does_not_parse_is_named_with_its_reason(run_fixture):
    result = run_fixture("capital_einsum", *RTX, "--bundle", "b")
    assert (result.status, result.json["verdict"], result.named) == (
        1,
        "fails",
        [["scores", "mix"]],
    )
    assert all("Einsum equation" in node["reason"] for node in result.finding["nodes"])
    assert result.finding["proven"] and "verified by running" in result.text


def test_different_unsupported_operators_are_found_in_one_run(command, tmp_path):
    text = """g (float[2,3,3] x) => (float[2] y) {
        a = Relu(x)  b = acme.Swirl(a)  c = Add(a, b)  d = Det(a)  e = Det(c)  y = Add(d, e) }"""
    onnx.save(parse(text), tmp_path / "m.onnx")
    assert command("run", "m.onnx", *RTX).named == [["b"], ["d", "e"]]


def test_nodes_that_the_parser_names_one_at_a_time_make_one_finding(command, tmp_path):
    steps = (
        f"n{i} = NonZero(t{i})  c{i} = Cast<to=1>(n{i})  s{i} = ReduceSum(c{i})  "
        f"t{i + 1} = Add(t{i}, s{i})"
        for i in range(25)
    )
    text = f"g (float[3,3] t0) => (float y) {{ {'  '.join(steps)}  y = Det(t25) }}"
    onnx.save(parse(text), tmp_path / "m.onnx")
    result = command("run", "m.onnx", *RTX)
    assert result.named == [[f"n{i}" for i in range(25)], ["y"]] and result.json["complete"]
    assert all(finding["proven"] for finding in result.json["findings"])


def test_the_parsers_reason_is_given_and_not_its_heading(command, tmp_path):
    text = """g (float length) => (int64[n] y) <int64 zero = {0}, int64 one = {1}> {
        whole = Cast<to=7>(length)  y = Range(zero, whole, one) }"""
    onnx.save(parse(text), tmp_path / "m.onnx")
    result = command("run", "m.onnx", *RTX)
    message = result.finding["message"]
    assert result.named == [["whole", "y"]] and result.finding["proven"]
    assert "Error Code" in message and "Invalid Node" not in message


@pytest.mark.parametrize("flags", [[], ["--good", FIXTURES / "unbuildable_output/o1.onnx"]])
def test_an_output_that_breaks_the_build_is_the_trigger(run_fixture, flags):
    result = run_fixture("unbuildable_output", *RTX, *flags, model="o3")
    assert (result.named, result.finding["proven"]) == ([["conv", "scale", "pad"]], True)
    assert (result.finding["triggered_by"], result.finding["hidden_by"]) == (
        ["pad_out"],
        ["conv_out"],
    )


def test_a_failure_under_a_profile_is_shrunk_with_the_profile_kept(command, tmp_path):
    text = """g (float[2,1,h,w] x, bool flag) => (float[2,1,20,20] y)
        <int64[4] sizes = {2,1,20,20}> {
        a = Tanh(x)
        choice = If(flag) <then_branch = t () => (float[] p) { p = Neg(a) },
                           else_branch = e () => (float[] q) { q = Abs(a) }>
        resize = Resize<mode="cubic", coordinate_transformation_mode="align_corners">
        (choice, , , sizes)
        y = Relu(resize) }"""
    onnx.save(parse(text, 19), tmp_path / "m.onnx")
    result = command(
        "run",
        "m.onnx",
        *RTX,
        "--minShapes=x:2x1x8x8",
        "--optShapes=x:2x1x16x16",
        "--maxShapes=x:2x1x32x32",
    )
    assert result.named == [["choice", "resize"]] and result.finding["shapes"]["profile_matters"]


@pytest.mark.skipif("gpu" in describe_gpu(), reason="this machine has a GPU")
def test_with_no_gpu_a_clean_build_is_inconclusive_but_ranges_are_checked(run_fixture):
    result = run_fixture("healthy_half", *RTX)
    assert result.status == 3 and "cannot compare" in result.text
    result = run_fixture("square_overflow", *RTX)
    assert result.status == 1 and "FP16 ends at 65504" in result.finding["summary"]
