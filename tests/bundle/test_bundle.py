import subprocess
import sys

import numpy as np
import onnx
import pytest
from polygraphy.comparator import RunResults
from polygraphy.json import load_json

from bisect_trt.graph.rename import rename_tensors
from fixtures.builder import Builder
from fixtures.faults import reversed_norm
from tests.support import ON_ORT, ROOT, patched_python


def secret_model(path):
    b = Builder()
    x = b.dense_blocks(b.input("x", ("secret_batch", 40, 512)), 512, 2)
    model = b.model(b.dense_blocks(reversed_norm(b, x, 512), 512, 1))
    rename_tensors(model, lambda name: f"../secret `{name}`;")
    for item in (model, model.graph, *model.graph.node):
        item.doc_string = "secret"
    for node in model.graph.node:
        node.name = f"secret/{node.name}"
    onnx.save(model, path)


def test_a_bundle_is_small_valid_and_fails_only_while_the_bug_exists(command, tmp_path):
    secret_model(tmp_path / "m.onnx")
    assert "verified by running" in command("run", "m.onnx", *ON_ORT, "--bundle", "b").text
    folder = tmp_path / "b"
    assert sum(file.stat().st_size for file in folder.iterdir()) < 30_000
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert "bisect_trt" not in (folder / "reproduce.py").read_text()

    ((name, value),) = np.load(folder / "inputs.npz").items()
    assert name.isidentifier() and (folder / "input_0.bin").read_bytes() == value.tobytes()
    np.testing.assert_array_equal(load_json(str(folder / "inputs.json"))[0][name], value)
    ((output, expected),) = np.load(folder / "expected.npz").items()
    np.testing.assert_array_equal(
        RunResults.load(str(folder / "expected.json"))["reference"][0][output], expected
    )

    hook = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"
    fixed = patched_python(tmp_path / "fixed", hook)
    assert [
        subprocess.call([python, folder / "reproduce.py"]) for python in (sys.executable, fixed)
    ] == [1, 0]

    again = command(
        "run", "b/model.onnx", "--input", "b/inputs.json", "--expected", "b/expected.json", *ON_ORT
    )
    assert again.status == 1 and "the export is sound" in again.text


def test_an_anonymous_bundle_holds_no_name_and_says_which_values_remain(command, tmp_path):
    secret_model(tmp_path / "secret.onnx")
    result = command("run", "secret.onnx", *ON_ORT, "--bundle", "b", "--anonymize")
    assert "verified by running" in result.text
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "b").iterdir())

    def floats(path):
        arrays = (onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer)
        return {
            value
            for array in arrays
            if array.dtype.kind == "f" and array.size <= 512
            for value in array.flat
        }

    # The optimiser only takes it for a layer norm if the exponent is 2.
    assert floats(tmp_path / "b/model.onnx") & floats(tmp_path / "secret.onnx") == {2.0}
    assert (tmp_path / "b/README.md").read_text().count("the failure needs them") == 1


@pytest.mark.parametrize("release", ["8dd0877", "331d4b1"])
def test_a_bundle_stored_by_a_release_can_be_diagnosed(command, release):
    folder = ROOT / "tests/stored/bundles" / release
    files = ("--input", folder / "inputs.npz", "--expected", folder / "expected.json")
    found = command("run", folder / "model.onnx", *files, *ON_ORT).json
    assert {each["check"]: each["state"] for each in found["checks"]}["expected"] == "passed"
