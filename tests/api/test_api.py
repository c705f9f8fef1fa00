"""The Python interface."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import bisect_trt
from bisect_trt.api.run import _request
from bisect_trt.cli.main import make_parser
from tests.support import FIXTURES, environment, named, parse, session_of

MODEL, INPUT = FIXTURES / "sign_flip/model.onnx", FIXTURES / "sign_flip/bug.npy"
X = np.random.default_rng(0).standard_normal((4, 8)).astype(np.float32)
CHAIN = "g (float[n,8] x) => (float[n,8] y) { a = Neg(x)  b = Tanh(a)  y = Neg(b) }"


class Own:
    """ONNX Runtime, with one operator taken for another."""

    name, version, float32_bits = "own", "2", 14

    def __init__(self, swap=("", "")):
        self.swap = swap

    def build(self, model):
        for node in model.graph.node:
            node.op_type = self.swap[1] if node.op_type == self.swap[0] else node.op_type
        session = session_of(model)
        return lambda feeds: session.run(None, feeds)


def test_the_public_names_are_few_and_all_there():
    assert len(bisect_trt.__all__) <= 9
    assert all(getattr(bisect_trt, name) for name in bisect_trt.__all__)


def test_a_script_with_no_main_guard_runs_once_and_leaves_no_file(tmp_path):
    (tmp_path / "s.py").write_text(
        "import bisect_trt\nprint('started')\n"
        f"print(bisect_trt.run({str(MODEL)!r}, {str(INPUT)!r}, candidate='onnxruntime'))\n"
    )
    out = subprocess.check_output(
        [sys.executable, "s.py"], cwd=tmp_path, env=environment(), text=True
    )
    assert out.count("started") == 1 and "DIVERGE  9 nodes from mean to bias" in out
    assert [path.name for path in tmp_path.iterdir()] == ["s.py"]


def test_a_model_and_arrays_in_memory_are_left_unchanged(command, tmp_path):
    model = onnx.load(MODEL)
    result = bisect_trt.run(model, {"x": np.load(INPUT)}, candidate="onnxruntime")
    assert isinstance(result.findings[0], bisect_trt.Finding) and len(named(result)[0]) == 9
    assert model == onnx.load(MODEL)
    assert result._repr_html_().startswith("<iframe sandbox") and "&lt;svg" in result._repr_html_()
    result.save(tmp_path / "r.json")
    assert result.summary in command("show", "r.json").text


def test_an_engine_of_ones_own_is_searched():
    result = bisect_trt.run(parse(CHAIN), X, candidate=Own(("Tanh", "Sigmoid")))
    assert (named(result), result.summary) == ([["b"]], "b is wrong on own 2.")


def test_an_operator_that_ones_own_engine_refuses_is_named():
    result = bisect_trt.run(parse(CHAIN), X, candidate=Own(("Tanh", "Unknown")))
    assert (result.verdict, named(result)) == ("fails", [["b"]])


@pytest.mark.parametrize("build", [lambda model: 1 / 0, lambda model: None, lambda m: lambda f: {}])
def test_a_broken_adapter_is_blamed_on_no_node(build):
    broken = type("Broken", (), {"build": staticmethod(build)})()
    result = bisect_trt.run(parse(CHAIN), X, candidate=broken)
    assert (result.verdict, result.findings) == ("inconclusive", ())


def test_a_judge_decides_what_is_good_enough():
    def same_top(name, expected, actual):
        return (expected.argmax(-1) == actual.argmax(-1)).all()

    monotone, reversing = Own(("Tanh", "Sigmoid")), Own(("Tanh", "Neg"))
    assert bisect_trt.run(parse(CHAIN), X, candidate=monotone, judge=same_top).verdict == "agree"
    assert named(bisect_trt.run(parse(CHAIN), X, candidate=reversing, judge=same_top)) == [["b"]]


def test_a_judge_that_works_in_place_disturbs_nothing():
    def careless(name, expected, actual):
        actual -= expected
        expected[:] = 0
        return abs(actual).max() < 1e-3

    assert bisect_trt.run(parse(CHAIN), X, candidate=Own(), judge=careless).verdict == "agree"
    result = bisect_trt.run(parse(CHAIN), X, candidate=Own(("Tanh", "Sin")), judge=careless)
    assert repr(result.findings) == "(<Finding operator, proven: 'b is wrong on own 2.'>,)"


def test_an_engine_may_return_its_only_output_bare():
    class Bare(Own):
        def build(self, model):
            run = super().build(model)
            return lambda feeds: values[0] if len(values := run(feeds)) == 1 else values

    assert named(bisect_trt.run(parse(CHAIN), X, candidate=Bare(("Tanh", "Sin")))) == [["b"]]


def test_every_option_becomes_a_flag_that_the_command_takes():
    options = {"sparse_weights": True, "provider_option": {"trt_cache": "a b", "level": 3}}
    request = _request(MODEL, {**options, "max_shapes": {"x": np.array([2, 8])}})
    assert request.sparse_weights and request.provider_option == ["trt_cache=a b", "level=3"]
    assert request.max_shapes == ["x:2x8"]
    assert vars(_request(MODEL, {})).keys() <= vars(make_parser().parse_args(["run", "m"])).keys()


@pytest.mark.parametrize("inputs", [[X, X], {"a": X}])
def test_advice_about_arrays_is_in_python_and_not_in_flags(inputs):
    model = parse("g (float[4,8] a, float[4,8] b) => (float[4,8] y) { y = Add(a, b) }")
    with pytest.raises(bisect_trt.BisectError, match="or a tuple in the model's order"):
        bisect_trt.run(model, inputs, candidate=Own())


def test_samples_shapes_and_expected_outputs_come_as_python_values():
    shapes = {"min_shapes": {"x": (1, 8)}, "max_shapes": {"x": (6, 8)}}
    result = bisect_trt.run(parse(CHAIN), [X, {"x": X[:2].tolist()}], candidate=Own(), **shapes)
    assert result.covers[:2] == ("sample 1 (x:4x8)", "sample 2 (x:2x8)")
    assert any("x:6x8" in label for label in result.covers)
    assert bisect_trt.run(parse(CHAIN), X, expected=X, candidate=Own()).findings[0].kind == "export"


def test_torch_tensors_are_taken_as_they_are():
    torch = pytest.importorskip("torch")
    for tensor in (torch.tensor(X, requires_grad=True), torch.tensor(X).bfloat16()):
        assert bisect_trt.run(parse(CHAIN), tensor, candidate=Own()).verdict == "agree"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": object()}, "not an ONNX model"),
        ({"model": "missing.onnx"}, "Cannot read the model"),
        ({"inputs": {"x": None}}, "not a tensor"),
        ({"inputs": {"z": X}}, "has no input 'z'"),
        ({"inputs": [X, "x.npy"]}, "mix files and arrays"),
        ({"candidate": "tvm"}, "invalid choice"),
        ({"candidate": object()}, "no `build` method"),
        ({"max_builds": 0}, "at least 1"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, message):
    with pytest.raises(bisect_trt.BisectError, match=message):
        bisect_trt.run(**{"model": parse(CHAIN), "inputs": X, "candidate": Own(), **arguments})


def test_assert_agrees_fails_with_the_report():
    assert bisect_trt.testing.assert_agrees(parse(CHAIN), X, candidate=Own()).verdict == "agree"
    with pytest.raises(AssertionError, match=r"(?s)DIVERGE  b is wrong.*Proof"):
        bisect_trt.testing.assert_agrees(parse(CHAIN), X, candidate=Own(("Tanh", "Sigmoid")))


def test_every_report_names_the_module_and_line_of_each_culprit(command, tmp_path):
    model = onnx.load(MODEL)
    for node in model.graph.node:
        if node.name in ("mean", "bias"):
            notes = {
                "name_scopes": "['', 'encoder.norm', 'op']",
                "class_hierarchy": "['net.Net', 'net.Norm', 'aten.op']",
                "stack_trace": f'File "net.py", line 3\n  File "{node.name}.py", line 7, in f',
            }
            for key, value in notes.items():
                node.metadata_props.add(key=f"pkg.torch.onnx.{key}", value=value)
    onnx.save(model, tmp_path / "m.onnx")
    flags = ("--candidate", "onnxruntime", "--html", "r.html", "--bundle", "b")
    result = command("run", "m.onnx", "--input", INPUT, *flags)
    files = ("r.html", "r.neighbourhood.onnx", "b/README.md")
    for report in (result.text.encode(), *((tmp_path / name).read_bytes() for name in files)):
        assert b"encoder.norm (Norm), mean.py:7" in report and b"bias.py:7" in report
    assert result.finding["nodes"][0]["source"] == "mean.py:7"
