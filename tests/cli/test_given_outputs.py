"""`--actual` and `--expected` from files, with each kind of engine and with none."""

import json

import jsonschema
import numpy as np
import onnx
import pytest
from polygraphy.comparator import IterationResult, RunResults

import bisect_trt
from bisect_trt.cli.main import main
from bisect_trt.errors import InputError
from bisect_trt.inputs.bind import Interface, load_actual, load_samples
from bisect_trt.inputs.conform import Slot
from tests.engines.via.far_side import bare_python
from tests.support import ON_ORT, ROOT, parse, run_on_ort

MODEL = parse(
    """g (float[n,3,4,4] x) => (float[n,48] y) {
    flat = Flatten(x)  soft = Softmax(flat)  y = Log(soft) }""",
    17,
)
X = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype("f")
(Y,), (BGR,) = (run_on_ort(MODEL, {"x": x.copy()}) for x in (X, X[:, ::-1]))
FLOAT = np.dtype("f")
INTERFACE = Interface(
    [Slot("input.1", FLOAT, (2,))], [Slot("/head/y:0", FLOAT, ()), Slot("z", FLOAT, ("n",))]
)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    onnx.save(MODEL, "m.onnx")
    np.savez("in.npz", x=X)

    def run(line, *more):
        status = main([*line.split(), *map(str, more)])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def test_trtexecs_dumps_give_a_mistake_in_every_report(cli, tmp_path):
    (dumps := tmp_path / "dumps").mkdir()
    X.tofile(dumps / "x.input.2.3.4.4.fp32.raw")
    BGR.tofile(dumps / "y.output.2.48.fp32.raw")
    line = "run m.onnx --input dumps --actual dumps --json f.json --html r.html --bundle b"
    status, said = cli(line, *ON_ORT)
    assert status == 1 and "Kind caller, channel order, proven" in said
    assert "Actual A fault: y is off by" in said and "No bundle was written" in said
    saved = json.loads((tmp_path / "f.json").read_text())
    jsonschema.validate(saved, json.loads((ROOT / "bisect_trt/findings.schema.json").read_text()))
    assert saved["actual"]["state"] == "fault" and saved["outputs"][0]["state"] == "right"
    page = (tmp_path / "r.html").read_text()
    assert "Your outputs</h2>" in page and "Convert between BGR and RGB" in page

    status, said = cli("fix f.json -o fixed.onnx")
    assert status == 1 and "no model can avoid that" in said and "Actual A fault" in said


@pytest.mark.parametrize(
    ("flag", "values", "status", "words"),
    [
        ("--actual", Y, 3, "Your outputs differ by rounding alone. PYTHON has no TensorRT."),
        ("--actual", Y * 2, 3, "A fault: y is off by 100%"),
        ("--actual", BGR, 1, "caller, channel order, not proven"),
        ("--expected", Y * 2, 1, "The reference differs from the expected y"),
    ],
)
def test_outputs_are_checked_with_no_tensorrt_at_all(cli, tmp_path, flag, values, status, words):
    np.save("out.npy", values)
    python = bare_python(tmp_path / "env")
    result, said = cli(f"run m.onnx --input in.npz {flag} out.npy --python env/python")
    assert python.exists() and result == status and " 0 builds " in said
    assert words.replace("PYTHON", "env/python") in said


def test_they_are_checked_where_classic_tensorrt_has_no_gpu(cli, stand_in):
    Y.astype("f2").tofile("out.bin")
    python = stand_in("10.3.0", gpus=0).python
    status, said = cli("run m.onnx --input in.npz --actual out.bin --python", python)
    assert status == 3 and "by rounding alone" in said and "needs a GPU even to build" in said


@pytest.mark.builder
def test_expected_outputs_are_checked_beside_the_real_builder(cli):
    np.save("out.npy", Y * 2)
    status, said = cli("run m.onnx --input in.npz --expected out.npy --workers 1")
    assert status == 1 and "Kind export, proven" in said


def test_python_takes_arrays():
    result = bisect_trt.run(MODEL, X, actual={"y": Y}, candidate="onnxruntime")
    assert (result.verdict, result.actual.same_as_our_build, result.flags) == ("agree", True, None)
    with pytest.raises(InputError, match="--actual needs exactly one sample"):
        bisect_trt.run(MODEL, actual=Y, candidate="onnxruntime")


def test_a_dumps_name_gives_its_tensor_shape_and_type(tmp_path):
    np.float32([1, 2]).tofile(tmp_path / "input.1.input.2.fp32.raw")
    np.float16(3).tofile(tmp_path / "_head_y_0.output..fp16.raw")
    np.int32([4, 5]).tofile(tmp_path / "z.output.-1.int32.raw")
    (sample,) = load_samples([str(tmp_path)], INTERFACE, {}, [])
    assert sample.feeds["input.1"].tolist() == [1, 2] and not sample.expected
    actual = load_actual([str(tmp_path)], INTERFACE)
    assert {name: t.array.tolist() for name, t in actual.items()} == {"/head/y:0": 3, "z": [4, 5]}


def test_of_polygraphys_runners_tensorrts_is_the_actual_one(tmp_path):
    results = RunResults()
    for number, runner in enumerate(("onnxrt-runner-N0", "trt-runner-N0")):
        results.append((runner, [IterationResult({"z": np.float32([number])})]))
    results.save(str(tmp_path / "out.json"))
    assert load_actual([str(tmp_path / "out.json")], INTERFACE)["z"].array.tolist() == [1]


@pytest.mark.parametrize(
    ("files", "spec", "words"),
    [
        (["z.output.3.fp32.raw"], "", "8 bytes, which is not what its name says"),
        (["input.1.input.2.fp32.raw"], "input.1.input.2.fp32.raw", "no output 'input.1'"),
        (["z.output.2.fp32.raw", "z.output.4.fp16.raw"], "", "'z' is given twice"),
        (["a.bin", "b.bin"], "", "holds 2 samples"),
        (["a.bin"], "a.bin", "Name each with --actual NAME=FILE"),
    ],
)
def test_outputs_that_cannot_be_told_apart_or_read_are_refused(tmp_path, files, spec, words):
    for name in files:
        (tmp_path / name).write_bytes(bytes(8))
    with pytest.raises(InputError, match=words):
        load_actual([str(tmp_path / spec)], INTERFACE)
