"""`--build-only` passes a model that builds, runs nothing, and never says `agree`."""

import hashlib
import json

import numpy as np
import pytest

import bisect_trt
from bisect_trt.cli.fix import execute as fix
from bisect_trt.cli.main import make_parser
from bisect_trt.cli.saved import resume
from bisect_trt.core import findings
from bisect_trt.core.experiment import EngineInfo
from bisect_trt.core.options import Request
from bisect_trt.engines.table import ENGINES
from bisect_trt.errors import InputError
from bisect_trt.report.html.page import render
from bisect_trt.session.load import Given, for_engine, read_problem
from bisect_trt.testing import assert_agrees
from tests.support import FIXTURES, named, parse, patched_python

MODEL = FIXTURES / "sign_flip/model.onnx"
CHAIN = "g (float[n,8] x) => (float[n,8] y) { a = Neg(x)  b = Tanh(a)  y = Neg(b) }"
X = np.ones((4, 8), np.float32)


class Counting:
    """It states no precision, so a full run would begin by probing it."""

    def __init__(self, refuses=""):
        self.refuses, self.runs = refuses, []

    def build(self, model):
        if any(node.op_type == self.refuses for node in model.graph.node):
            raise ValueError("no such layer")
        return self.runs.append


def shown(path):
    arguments = make_parser().parse_args(["show", str(path)])
    return arguments.execute(arguments)


def test_no_sample_is_blamed_for_a_model_that_never_builds():
    engine = Counting(refuses="Tanh")
    result = bisect_trt.run(parse(CHAIN), [X, -X], candidate=engine, build_only=True)
    assert named(result) == [["b"]] and not any("wrong" in note for note in result.notes)


def test_a_model_that_builds_passes_with_no_run_and_no_word_of_agreement(tmp_path, capsys):
    result = assert_agrees(parse(CHAIN), X, candidate=(engine := Counting()), build_only=True)
    assert not engine.runs and result.cost.builds == 1
    result.save(tmp_path / "f.json")
    saved = json.loads((tmp_path / "f.json").read_text())
    assert (saved["verdict"], saved["only_built"], saved["flags"]) == ("inconclusive", True, None)
    assert shown(tmp_path / "f.json") == 0
    for report in (capsys.readouterr().out, render(result)):
        assert "BUILDS" in report and "agree" not in report.lower()
        assert "no values were compared" in " ".join(report.split())


def test_a_model_that_does_not_build_is_diagnosed_with_no_run():
    result = bisect_trt.run(parse(CHAIN), candidate=(engine := Counting("Tanh")), build_only=True)
    assert (result.verdict, result.exit_status, named(result)) == ("fails", 1, [["b"]])
    assert result.findings[0].proven and not result.only_built and not engine.runs


def test_a_flag_that_our_build_lacks_is_no_pass():
    with pytest.raises(AssertionError, match="lacks --refit"):
        assert_agrees(parse(CHAIN), candidate=Counting(), build_only=True, trtexec="--refit")


def test_an_interpreter_that_gives_no_answer_is_not_hidden_by_one_that_builds(tmp_path):
    short = patched_python(tmp_path / "short", "raise MemoryError('bad_alloc')", "9.9")
    pythons = [patched_python(tmp_path / "fine"), short]
    result = bisect_trt.run(MODEL, candidate="onnxruntime", python=pythons, build_only=True)
    assert result.exit_status == 3 and "out of memory" in result.summary


@pytest.mark.parametrize(
    ("flags", "given", "name"),
    [
        ({"atol": 0.0}, Given(), "--atol"),
        ({"actual": ["y.npy"]}, Given(), "--actual"),
        ({"trtexec": "trtexec --loadEngine=e.plan"}, Given(), "--engine"),
        ({}, Given(judge=lambda *values: True), "--judge"),
    ],
)
def test_a_check_of_values_is_refused_and_not_dropped(tmp_path, flags, given, name):
    with pytest.raises(InputError, match=f"{name} is about the model's results"):
        read_problem(Request(MODEL, build_only=True, **flags), tmp_path, [], given)


def test_outputs_beside_the_inputs_are_kept_and_a_provider_is_refused(tmp_path):
    (tmp_path / "m.onnx").write_bytes(parse(CHAIN).SerializeToString())
    np.savez(tmp_path / "m.npz", x=X, y=X)
    request = Request(tmp_path / "m.onnx", [str(tmp_path / "m.npz")], build_only=True)
    problem = read_problem(request, tmp_path, [])
    assert problem.has_outputs_to_check
    with pytest.raises(InputError, match="first run"):
        for_engine(problem, EngineInfo("", kind=ENGINES["onnxruntime-tensorrt"]), [], None)


def test_fix_refuses_the_flag_and_takes_the_findings_of_such_a_run(tmp_path):
    with pytest.raises(InputError, match="--allow-unverified"):
        fix(make_parser().parse_args(["fix", str(MODEL), "-o", "x.onnx", "--build-only"]))
    model = {"path": str(MODEL), "sha256": hashlib.sha256(MODEL.read_bytes()).hexdigest()}
    saved = findings.Findings("fails", model=model, flags=("--fp16", "--build-only"))
    findings.save(saved, tmp_path / "f.json")
    assert resume(Request(tmp_path / "f.json"))[0].flags() == ("--fp16",)
